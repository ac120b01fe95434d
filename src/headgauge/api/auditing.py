"""The analyses that measure a model and leave it alone."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Unpack

from headgauge.ablation.prompts import prompt_rows
from headgauge.ablation.study import study
from headgauge.api import sections
from headgauge.api.calls import Call, documented
from headgauge.api.job import Job, running
from headgauge.api.sections import MetricChoice
from headgauge.batch import MAIN
from headgauge.data.dataset import Dataset
from headgauge.data.read import Data
from headgauge.engine.running.fit import fitted
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.replacement import check_mode
from headgauge.errors import HeadgaugeError, check_positive
from headgauge.gauge.flip import DEFAULT_KINDS, flip_experiment
from headgauge.geometry.survey import survey
from headgauge.heads import parse_heads
from headgauge.models.loading.opening import Model, open_model, open_weights
from headgauge.options import GaugeKind, Heads, Layers, Mode, Options, select_options
from headgauge.probes import builtin
from headgauge.probes.markers import with_markers
from headgauge.probes.plan import plan_probes
from headgauge.report.results import Results
from headgauge.spelling import option


@documented
def audit(
    model: Model,
    data: Data | None = None,
    *,
    mode: Mode = "zero",
    metric: MetricChoice = None,
    higher_is_better: bool = False,
    probes: Data | None = None,
    markers: Mapping[str, int] | None = None,
    probe_batches: int | None = None,
    skip_probe: bool = False,
    fold_norms: bool = False,
    draws: int = 5,
    exact: int | None = None,
    **options: Unpack[Options],
) -> Results:
    """Weight geometry, the flip experiment, the ablation sweep and the probes, in one run.

    What the model or the data does not allow is left out, and `results.skipped` says why.
    """
    call = Call.of(audit, locals())
    asked = sections.Audit(**select_options(call.options, sections.Audit))
    with running("audit", model, call) as job:
        prepared = asked.prepare(job, data)
        job = job.on(prepared.main, resumable=True)
        return job.finish(**asked.measure(job, prepared))


@documented
def measure_weights(
    model: Model,
    data: Data | None = None,
    *,
    fold_norms: bool = False,
    composition: bool = False,
    **options: Unpack[Options],
) -> Results:
    """Overlap, ranks and circuit measures. `data` adds the response signature.

    Without data, a safetensors checkpoint is read a layer at a time and never built.
    """
    call = Call.of(measure_weights, locals())
    with running("weights", model, call, open_weights if data is None else open_model) as job:
        job = job.on(None if data is None else job.read(data), resumable=False)
        moments = sections.moments(job)
        with job.timed("geometry"):
            geometry = survey(
                job.model, fold_norms=fold_norms, composition=composition, moments=moments
            )
        return job.finish(geometry=geometry)


@documented
def flip_gauge(
    model: Model,
    data: Data | None = None,
    *,
    kind: GaugeKind | Iterable[GaugeKind] = DEFAULT_KINDS,
    scale: float | Iterable[float] | None = None,
    draws: int = 5,
    layers: Layers | None = None,
    **options: Unpack[Options],
) -> Results:
    """Apply random gauges, and report which measures and decisions move. `model` is unchanged."""
    kind = [kind] if isinstance(kind, str) else list(kind)
    scale = [scale] if isinstance(scale, int | float) else list(scale or ())
    call = Call.of(flip_gauge, locals())
    check_positive(draws=draws)
    with running("gauge", model, call) as job:
        job = job.on(None if data is None else job.read(data), resumable=False)
        with job.timed("gauge"):
            flips = flip_experiment(
                job.model,
                kind,
                scale,
                layers,
                draws=draws,
                seed=job.seed,
                moments=sections.moments(job),
            )
        return job.finish(gauge=flips)


@documented
def ablate(
    model: Model,
    data: Data | None = None,
    *,
    mode: Mode | None = None,
    metric: MetricChoice = None,
    higher_is_better: bool = False,
    heads: Heads | None = None,
    together: bool = False,
    keep_only: bool = False,
    top: int | None = None,
    exact: int | None = None,
    **options: Unpack[Options],
) -> Results:
    """What losing each head costs, measured exactly.

    `heads` narrows the sweep; `together` also removes them as a group, and `keep_only` removes
    all others. `top=K` races the heads, and stops spending data on those whose place is settled.
    `exact=N` measures about N examples a head, and lets the gradient speak for the others.
    `metric` is a name, or `function(output, batch)`.
    """
    mode = mode or ("mean" if keep_only else "zero")
    heads = heads if heads is None or isinstance(heads, str) else list(heads)
    call = Call.of(ablate, locals())
    check_mode(mode)
    check_positive(top=top, exact=exact)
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
    if together + keep_only + bool(top) > 1:
        raise HeadgaugeError(
            f"Choose one of {option('together', True)}, {option('keep_only', True)} and "
            f"{option('top')}."
        )
    with running("ablate", model, call) as job:
        chosen = None if heads is None else parse_heads(job.model.layers, heads)
        check_mode(mode, job.model)
        main = job.read(data)
        metrics = choose_metrics(metric, main, higher_is_better=higher_is_better)
        job = job.on(main, resumable=True)
        with job.timed("ablation"):
            engine = job.engine(main, metrics, mode)
            chosen = chosen or engine.heads
            ablation = study(
                engine,
                chosen,
                sections.effort(job, exact),
                top=top,
                together=together,
                keep_only=keep_only,
            )
        return job.finish(ablation=ablation, prompts=prompt_rows(engine))


@documented
def probe(
    model: Model,
    probes: Data | None = None,
    *,
    data: Data | None = None,
    markers: Mapping[str, int] | None = None,
    mode: Mode = "zero",
    probe_batches: int | None = None,
    exact: int | None = None,
    ablation: bool = True,
    **options: Unpack[Options],
) -> Results:
    """Ablate every head on each probe, and name roles.

    `probes` are built-in names, files, batches with `mask` or `masks`, or a dict of those by
    name; by default the built-in ones. `markers` score the positions of `data` where the input
    is a given token. `data` is also the plain text against which selectivity is taken.

    `ablation=False` gives only the pattern scores and roles, quickly enough for a training loop:
    on `data` if it is given, and else on the built-in repeats.
    """
    call = Call.of(probe, locals())
    check_positive(exact=exact)
    check_mode(mode)
    if not ablation and (markers or exact or mode != "zero"):
        raise HeadgaugeError(
            f"{option('ablation', False)} leaves no place for {option('markers')}, "
            f"{option('exact')} or {option('mode')}."
        )
    with running("probe", model, call) as job:
        if not ablation:
            scored = job.read(data) if data is not None else _probed(job, probes, probe_batches)
            job = job.on(scored, resumable=False)
            return job.finish(**sections.patterns(job, scored))
        check_mode(mode, job.model)
        main = with_markers(job.read(data), markers) if data is not None or markers else None
        if probes is None and main and main.n_scored.keys() != {MAIN}:
            probes = []  # The data brings its own.
        plan = plan_probes(job.model, probes, job.data_options, probe_batches, main)
        job.note(*plan.notes)
        by_loss = any(choose_metrics(None, s.data)[0].info.name == "loss" for s in plan.sets)
        if main is None and by_loss and job.model.spec.task.predicts_tokens:
            with job.optional("ablation"):
                main = job.read(None)
        job = job.on(main, resumable=True)
        metrics = choose_metrics(None, main) if main else None
        prepared, found = (
            sections.Prepared(main, metrics, plan, exact),
            sections.patterns_on_dup(job, plan),
        )
        return job.finish(**sections.sweeps(job, prepared, mode, exact, job.announce(found)))


def _probed(job: Job, probes: Data | None, batches: int | None) -> Dataset:
    """The data for pattern scores: the built-in repeats, or else the first probe of the user's."""
    job.model.require("patterns")
    spec = job.model.spec
    if probes is None and "dup" in builtin.available(spec):
        maker = builtin.ProbeMaker(
            spec, count=replace(job.data_options, batches=batches).limit, seed=job.seed
        )
        return fitted(job.model, maker.repeats().dataset(spec))
    plan = plan_probes(job.model, probes, job.data_options, batches, None)
    return plan.repeats.dataset(spec) if plan.repeats else plan.sets[0].data
