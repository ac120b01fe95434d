"""Defines `ablate`, which measures what a model loses with each head."""

from typing import Unpack

from headgauge.ablation.prompts import prompt_rows
from headgauge.ablation.study import study
from headgauge.api.calls import Request, public_function
from headgauge.api.sections import MetricChoice, effort
from headgauge.api.starting import running
from headgauge.data.read import Data
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.replacement import check_mode
from headgauge.errors import HeadgaugeError, check_positive
from headgauge.heads import parse_heads
from headgauge.models.loading.opening import Model
from headgauge.options import HeadNames, Mode, Options
from headgauge.report.results import Results
from headgauge.spelling import option


@public_function
def ablate(
    model: Model,
    data: Data | None = None,
    *,
    mode: Mode | None = None,
    metric: MetricChoice = None,
    higher_is_better: bool = False,
    heads: HeadNames | None = None,
    together: bool = False,
    keep_only: bool = False,
    top: int | None = None,
    exact: int | None = None,
    **options: Unpack[Options],
) -> Results:
    """Removes each head in turn, and measures how much worse the model does on `data`.

    That change is the head's *damage*. It is in `results.ablation.delta[layer][head]`, with a 95%
    interval from `low` to `high`. `metric` is a name, or a function `metric(output, batch)`.

    By default every head is run on every example. Three options do less: `heads` measures only
    those named; `top=K` stops measuring a head once it is clearly among the K most damaging or
    clearly not; and `exact=N` runs each head on about N examples, and estimates the others from
    the gradient.
    """
    mode = mode or ("mean" if keep_only else "zero")
    heads = heads if heads is None or isinstance(heads, str) else list(heads)
    request = Request.of(ablate, locals())
    check_mode(mode)
    check_positive(top=top, exact=exact)
    _check_options_agree(heads=heads, together=together, keep_only=keep_only, top=top, exact=exact)
    with running("ablate", model, request) as job:
        named_heads = None if heads is None else parse_heads(job.model.layers, heads)
        check_mode(mode, job.model)
        dataset = job.read(data)
        metrics = choose_metrics(metric, dataset, higher_is_better=higher_is_better)
        job = job.with_data(dataset, resumable=True)
        with job.timed("ablation"):
            engine = job.engine(dataset, metrics, mode)
            ablation = study(
                engine,
                named_heads or engine.heads,
                effort(job, exact),
                top=top,
                together=together,
                keep_only=keep_only,
            )
        return job.finish(ablation=ablation, prompts=prompt_rows(engine))


def _check_options_agree(
    *, heads: HeadNames | None, together: bool, keep_only: bool, top: int | None, exact: int | None
) -> None:
    if top and exact:
        raise HeadgaugeError(
            f"{option('top')} decides for itself how many examples each head gets; leave out "
            f"{option('exact')}."
        )
    if (together or keep_only) and heads is None:
        raise HeadgaugeError(
            f"{option('together', True)} and {option('keep_only', True)} need a list of "
            f"{option('heads')}."
        )
    if sum(map(bool, (together, keep_only, top))) > 1:
        raise HeadgaugeError(
            f"Choose one of {option('together', True)}, {option('keep_only', True)} and "
            f"{option('top')}."
        )
