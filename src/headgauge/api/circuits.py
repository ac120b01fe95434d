"""From a ranking to a mechanism: explaining heads, and tracing a task."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

from headgauge.ablation.prompts import prompt_rows
from headgauge.api.calls import Call, documented
from headgauge.api.job import Job, running
from headgauge.api.sections import MetricChoice
from headgauge.circuits import builtin_prompts
from headgauge.circuits.explain import explain_heads
from headgauge.circuits.trace import TaskRows, Tracer, check_task
from headgauge.data.dataset import Dataset
from headgauge.data.read import Data, read_data
from headgauge.engine.running.fit import fitted
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.replacement import check_mode
from headgauge.errors import HeadgaugeError, Unsupported, check_positive
from headgauge.heads import parse_heads
from headgauge.models.loading.opening import Model
from headgauge.options import Heads, Mode, Options
from headgauge.report.results import Results
from headgauge.results.circuits import Circuit
from headgauge.spelling import option

_TEXT_WINDOWS, _SAMPLE_TOKENS = 64, 4096  # A few heads can afford more text than a sweep of all.


@documented
def explain(
    model: Model,
    heads: Heads,
    data: Data | None = None,
    *,
    prompt: str | Iterable[str] | None = None,
    mode: Mode = "zero",
    metric: MetricChoice = None,
    higher_is_better: bool = False,
    examples: int = 10,
    **options: Unpack[Options],
) -> Results:
    """The passages where each of `heads` matters most and where it hurts, and what it does there.

    With `prompt` in place of `data`, the heads' attention and damage on just that text.
    """
    heads = heads if isinstance(heads, str) else list(heads)
    prompt = None if prompt is None else [prompt] if isinstance(prompt, str) else list(prompt)
    call = Call.of(explain, locals())
    check_mode(mode)
    check_positive(examples=examples)
    if prompt is not None and data is not None:
        raise HeadgaugeError(f"Give {option('prompt')} or {option('data')}, not both.")
    with running("explain", model, call) as job:
        chosen = parse_heads(job.model.layers, heads)
        check_mode(mode, job.model)
        more = replace(job.data_options, text_windows=_TEXT_WINDOWS, sample_tokens=_SAMPLE_TOKENS)
        job = replace(job, data_options=more)
        main = job.read(data) if prompt is None else job.read(prompt, "the prompts")
        metrics = choose_metrics(metric, main, higher_is_better=higher_is_better)
        job = job.on(main, resumable=False)
        with job.timed("explanations"):
            engine = job.engine(main, metrics, mode)
            found, ablation = explain_heads(engine, chosen, examples, whole=prompt is not None)
            idle = [name for name, own in found.items() if own.is_idle]
            if idle and mode == "zero" and prompt is None:
                engine, again = (
                    job.engine(main, metrics, "mean"),
                    parse_heads(job.model.layers, idle),
                )
                for name, own in explain_heads(engine, again, examples, whole=False)[0].items():
                    found[name] = replace(found[name], beyond_mean=own.examples)
        return job.finish(explanations=found, ablation=ablation)


@documented
def trace(
    model: Model,
    data: Data | None = None,
    *,
    eval_data: Data | None = None,
    metric: MetricChoice = None,
    higher_is_better: bool = False,
    edges: int = 50,
    **options: Unpack[Options],
) -> Results:
    """The circuit by which the model does a task: which parts feed which, checked by patching.

    `data` is a table of prompt, counterfactual, answer and optionally distractor; by default a
    built-in task. Without `eval_data`, its second half is kept back to judge the circuit.
    """
    call = Call.of(trace, locals())
    if edges < 0:
        raise HeadgaugeError(f"{option('edges')} must be zero or more, not {edges}.")
    with running("trace", model, call) as job:
        job.model.require("tap")
        if not job.model.spec.task.predicts_tokens:
            raise Unsupported(
                "A task is made of prompts and answers, so it needs a language model."
            )
        if data is None:
            main = job.read(
                builtin_prompts.indirect_objects(job.model.spec, job.seed), builtin_prompts.SOURCE
            )
        else:
            main = job.read(data)
        judging = None if eval_data is None else _judging(job, eval_data, main)
        for rows in filter(None, (main, judging)):
            check_task(rows)
        metrics = choose_metrics(metric, main, higher_is_better=higher_is_better)[:1]
        job = job.on(main, resumable=False)
        engine, half = job.engine(main, metrics, "resample"), (main.size + 1) // 2
        ranking_rows, held_out = (
            TaskRows(engine, range(half)),
            TaskRows(engine, range(half, main.size)),
        )
        if judging:
            choose_metrics(metric or metrics[0].info.name, judging)  # It must suit these rows too.
            ranking_rows = TaskRows(engine, range(main.size))
            held_out = TaskRows(job.engine(judging, metrics, "resample"), range(judging.size))
        tracer = Tracer(
            ranking_rows=ranking_rows,
            held_out=held_out,
            n_exact=edges,
            note=job.note,
            skip=job.skip,
        )
        circuit = job.section("circuit", Circuit, tracer.run)
        return job.finish(circuit=circuit, prompts=prompt_rows(engine))


def _judging(job: Job, eval_data: Data, main: Dataset) -> Dataset:
    data = fitted(
        job.model, read_data(eval_data, main.spec, replace(job.data_options, batches=None))
    )
    job.note(*(f"Evaluation data: {note}" for note in data.notes))
    if data.fingerprint == main.fingerprint:
        job.note("The evaluation data also ranked the edges, so faithfulness flatters the circuit.")
    return data
