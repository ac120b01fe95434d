"""Defines `probe`, which finds the heads that have a certain job."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Unpack

from headgauge.api.calls import Request, public_function
from headgauge.api.job import Job
from headgauge.api.sections import SweepInputs, patterns, patterns_on_dup, with_sweeps
from headgauge.api.starting import running
from headgauge.batch import MAIN
from headgauge.data.dataset import Dataset
from headgauge.data.read import Data
from headgauge.engine.running.fit import fitted
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.replacement import check_mode
from headgauge.errors import HeadgaugeError, check_positive
from headgauge.models.loading.opening import Model
from headgauge.options import Mode, Options
from headgauge.probes import builtin
from headgauge.probes.markers import with_markers
from headgauge.probes.plan import ProbePlan, plan_probes
from headgauge.report.results import Results
from headgauge.spelling import option


@public_function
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
    """Finds the heads that a skill depends on, and names roles such as induction heads.

    A *probe* is data on which only chosen positions are scored, such as the second showing of a
    repeated sequence. Each head is removed in turn on each probe, which gives `results.probes`
    and `results.roles`.

    `probes` are built-in names, files, batches with a `mask` or `masks`, or a dict of those by
    name. The default is the built-in probes. `markers` adds probes that score `data` wherever the
    input is a given token. `data` is also the ordinary text with which the probes are compared, to
    tell a head that serves one skill from a head that matters everywhere.

    `ablation=False` removes no head, and names the roles from attention patterns alone, which is
    quick enough for a training loop. It reads the patterns on `data`, or else on built-in repeats.
    """
    request = Request.of(probe, locals())
    check_positive(exact=exact)
    check_mode(mode)
    if not ablation and (markers or exact or mode != "zero"):
        raise HeadgaugeError(
            f"{option('ablation', False)} removes no head, so it cannot go with "
            f"{option('markers')}, {option('exact')} or {option('mode')}."
        )
    with running("probe", model, request) as job:
        if not ablation:
            dataset = _pattern_data(job, probes, probe_batches) if data is None else job.read(data)
            job = job.with_data(dataset, resumable=False)
            return job.finish(**patterns(job, dataset))
        check_mode(mode, job.model)
        main, plan = _read_main_and_probes(job, data, markers, probes, probe_batches)
        job = job.with_data(main, resumable=True)
        inputs = SweepInputs(
            main=main,
            metrics=choose_metrics(None, main) if main else None,
            probes=plan,
            mode=mode,
            exact_on_main=exact,
            exact_on_probes=exact,
        )
        sections = patterns_on_dup(job, plan)
        job.announce(sections)
        return job.finish(**with_sweeps(job, inputs, sections, measure_work=False))


def _read_main_and_probes(
    job: Job,
    data: Data | None,
    markers: Mapping[str, int] | None,
    probes: Data | None,
    probe_batches: int | None,
) -> tuple[Dataset | None, ProbePlan]:
    """Returns the ordinary data, if any is given or needed, and the probes."""
    main = None
    if data is not None or markers:
        main = with_markers(job.read(data), markers)
    if probes is None and main and main.n_scored.keys() != {MAIN}:
        probes = []  # The further masks of the data are the probes, in place of the built-in ones.
    plan = plan_probes(job.model, probes, job.data_options, probe_batches, main)
    job.note(*plan.notes)
    # A loss on a probe can be compared with the loss on the bundled text.
    has_a_loss = any(_is_scored_by_loss(probe_set.data) for probe_set in plan.sets)
    if main is None and has_a_loss and job.model.spec.task.predicts_tokens:
        with job.optional("ablation"):
            main = job.read(None)
    return main, plan


def _is_scored_by_loss(data: Dataset) -> bool:
    return choose_metrics(None, data)[0].info.name == "loss"


def _pattern_data(job: Job, probes: Data | None, n_batches: int | None) -> Dataset:
    """Returns the data for pattern scores: the built-in repeats, or else the first probe."""
    job.model.require("patterns")
    spec = job.model.spec
    if probes is None and "dup" in builtin.available(spec):
        n_examples = replace(job.data_options, batches=n_batches).limit
        maker = builtin.ProbeMaker(spec, count=n_examples, seed=job.seed)
        return fitted(job.model, maker.repeats().dataset(spec))
    plan = plan_probes(job.model, probes, job.data_options, n_batches, None)
    return plan.repeats.dataset(spec) if plan.repeats else plan.sets[0].data
