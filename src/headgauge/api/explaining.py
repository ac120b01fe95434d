"""Defines `explain`, which shows what a head does by the passages in which it matters."""

from collections.abc import Iterable
from typing import Unpack

from headgauge.api.calls import Request, public_function
from headgauge.api.sections import MetricChoice
from headgauge.api.starting import running
from headgauge.circuits.explain import explain_heads, with_work
from headgauge.data.read import Data
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.replacement import check_mode
from headgauge.errors import HeadgaugeError, check_positive
from headgauge.heads import parse_heads
from headgauge.models.loading.opening import Model
from headgauge.options import HeadNames, Mode, Options
from headgauge.report.results import Results
from headgauge.spelling import option

# Explaining a few heads can afford more text than a sweep of all.
_TEXT_WINDOWS = 64
_SAMPLE_TOKENS = 4096


@public_function
def explain(
    model: Model,
    heads: HeadNames,
    data: Data | None = None,
    *,
    prompt: str | Iterable[str] | None = None,
    mode: Mode = "zero",
    metric: MetricChoice = None,
    higher_is_better: bool = False,
    examples: int = 10,
    **options: Unpack[Options],
) -> Results:
    """Shows what each of `heads` does, by the passages of `data` in which it matters most.

    `results.explanations["L5H1"]` has the predictions that suffer most without that head and those
    that gain most, with where the head looks in each. With `prompt` in place of `data`, it also
    has the head's whole attention pattern on that text. Where heads are zeroed on `data`, its
    `beyond_mean` has the passages that miss the head's work, and not only its constant output.
    """
    heads = heads if isinstance(heads, str) else list(heads)
    if prompt is not None:
        prompt = [prompt] if isinstance(prompt, str) else list(prompt)
    request = Request.of(explain, locals())
    check_mode(mode)
    check_positive(examples=examples)
    if prompt is not None and data is not None:
        raise HeadgaugeError(f"Give {option('prompt')} or {option('data')}, not both.")
    with running("explain", model, request) as job:
        named_heads = parse_heads(job.model.layers, heads)
        check_mode(mode, job.model)
        job = job.with_data_options(text_windows=_TEXT_WINDOWS, sample_tokens=_SAMPLE_TOKENS)
        dataset = job.read(data) if prompt is None else job.read(prompt, "the prompts")
        metrics = choose_metrics(metric, dataset, higher_is_better=higher_is_better)
        job = job.with_data(dataset, resumable=True)
        with job.timed("explanations"):
            engine = job.engine(dataset, metrics, mode)
            explanations, ablation = explain_heads(
                engine, named_heads, examples, whole=prompt is not None
            )
            # The mean over a prompt's few tokens would hold much of what the head does there.
            work_engine = engine.keeping_constants() if prompt is None else engine
            if work_engine is not engine:
                explanations, ablation = with_work(
                    work_engine, named_heads, examples, explanations, ablation
                )
        return job.finish(explanations=explanations, ablation=ablation)
