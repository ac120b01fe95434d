"""Defines `audit`, which measures a model's weights, damages, roles and gauges in one run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Unpack

from headgauge.ablation.slopes import is_differentiable
from headgauge.api.calls import Request, public_function
from headgauge.api.job import Job
from headgauge.api.sections import (
    MetricChoice,
    SectionsByName,
    SweepInputs,
    patterns_on_dup,
    statistics,
    with_sweeps,
)
from headgauge.api.starting import running
from headgauge.data.dataset import Dataset
from headgauge.data.read import Data, read_data
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.scoring.scorer import Metric
from headgauge.engine.variants.replacement import check_mode
from headgauge.errors import HeadgaugeError, check_positive
from headgauge.gauge.flip import flip_experiment
from headgauge.geometry.survey import survey
from headgauge.models.loading.opening import Model
from headgauge.options import Mode, Options, select_options
from headgauge.probes.markers import with_markers
from headgauge.probes.plan import ProbePlan, plan_probes
from headgauge.report.results import Results
from headgauge.results.gauge import GaugeSweep
from headgauge.results.geometry import Geometry
from headgauge.spelling import option

# How the bundled sample is used where the gradient helps. Its windows are short, since many small
# examples correct the gradient better than a few large ones.
_SAMPLE_TOKENS = 6144
_SAMPLE_WINDOW_LENGTH = 32
_SAMPLE_EXACT = 7
_SAMPLE_EXACT_FOR_WORK = 3


@public_function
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
    """Finds out which attention heads matter, what they do, and what their weights look like.

    This is the work of `ablate`, `probe`, `measure_weights` and `flip_gauge` in one run. Without
    `data`, a model of text is measured on a bundled sample. What the model or the data does not
    allow is left out, and `results.skipped` says why.

    Zeroing a head also takes away its constant output. So in that mode,
    `results.ablation.beyond_mean` has the damage with the head's mean in its place, which is the
    head's *work*. The findings rest on that.
    """
    request = Request.of(audit, locals())
    auditor = Auditor(**select_options(request.options, Auditor))
    with running("audit", model, request) as job:
        inputs = auditor.read_inputs(job, data)
        job = job.with_data(inputs.main, resumable=True)
        return job.finish(**auditor.measure(job, inputs))


@dataclass(frozen=True, kw_only=True)
class Auditor:
    """Audits one model, or each of a series. Its fields are the options of `audit`."""

    mode: str
    higher_is_better: bool
    skip_probe: bool
    fold_norms: bool
    metric: MetricChoice = None
    probes: Data | None = None
    markers: Mapping[str, int] | None = None
    probe_batches: int | None = None
    exact: int | None = None
    draws: int | None = None  # None leaves the flip experiment out.

    def __post_init__(self) -> None:
        check_mode(self.mode)
        check_positive(draws=self.draws, exact=self.exact)
        if self.skip_probe and (self.probes is not None or self.markers):
            raise HeadgaugeError(
                f"{option('skip_probe', True)} runs no probe, so it cannot go with "
                f"{option('probes')} or {option('markers')}."
            )

    def read_inputs(self, job: Job, data: Data | None) -> SweepInputs:
        """Reads and checks all the data, so that a fault in it shows before any long work."""
        main = None
        metrics = None
        exact_on_main, exact_for_work = self.exact, None
        with job.optional("ablation"):
            check_mode(self.mode, job.model)
            reader = job
            if data is None and self._can_afford_larger_sample(job):
                reader = job.with_data_options(
                    sample_tokens=_SAMPLE_TOKENS, sample_length=_SAMPLE_WINDOW_LENGTH
                )
                if not self.exact:
                    exact_on_main, exact_for_work = _SAMPLE_EXACT, _SAMPLE_EXACT_FOR_WORK
            main = with_markers(reader.read(data), self.markers)
            metrics = self._metrics(main)
        probes = self._read_probes(job, main)
        job.note(*probes.notes)
        return SweepInputs(
            main=main,
            metrics=metrics,
            probes=probes,
            mode=self.mode,
            exact_on_main=exact_on_main,
            exact_on_probes=self.exact,
            exact_for_work=exact_for_work,
        )

    def measure(self, job: Job, inputs: SweepInputs) -> SectionsByName:
        """Measures every section. The quick ones come first, and print their findings at once."""
        model = job.model
        sections = patterns_on_dup(job, inputs.probes)
        job.announce(sections)
        of_heads = statistics(job)
        means, moments = (of_heads.means, of_heads.moments) if of_heads else (None, None)
        sections["geometry"] = job.section(
            "geometry", Geometry, lambda: survey(model, fold_norms=self.fold_norms, moments=moments)
        )
        job.announce({"geometry": sections["geometry"]})
        sections = with_sweeps(job, inputs, sections, measure_work=True, means=means)
        draws = self.draws
        if draws:
            sections["gauge"] = job.section(
                "gauge",
                GaugeSweep,
                lambda: flip_experiment(
                    model, draws=draws, seed=job.seed, moments=moments, brief=True
                ),
            )
        return sections

    def _read_probes(self, job: Job, main: Dataset | None) -> ProbePlan:
        if self.skip_probe:
            job.skip("probes", f"{option('skip_probe', True)} was given.")
            return ProbePlan()
        with job.optional("probes"):
            check_mode(self.mode, job.model)
            may_estimate = not (self.exact or self.probe_batches)
            return plan_probes(
                job.model,
                self.probes,
                job.data_options,
                self.probe_batches,
                main,
                may_estimate=may_estimate,
            )
        return ProbePlan()

    def _metrics(self, data: Dataset) -> tuple[Metric, ...]:
        return choose_metrics(self.metric, data, higher_is_better=self.higher_is_better)

    def _can_afford_larger_sample(self, job: Job) -> bool:
        """Returns whether the gradient can stand in for most exact passes on the bundled sample."""
        if job.model.own_data or self.markers or job.data_options.limit:
            return False
        sample = read_data(None, job.model.spec, job.data_options)
        return is_differentiable(job.model, sample, self._metrics(sample)[0])
