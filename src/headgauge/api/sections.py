"""The sections that an audit is made of, and that other commands share with it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch import Tensor

from headgauge.ablation.assisted import Effort
from headgauge.ablation.prompts import prompt_rows
from headgauge.ablation.slopes import is_differentiable
from headgauge.ablation.study import whole_sweep
from headgauge.api.job import Job
from headgauge.batch import MAIN
from headgauge.data.dataset import Dataset, evenly
from headgauge.data.read import Data, read_data
from headgauge.engine.engine import Engine
from headgauge.engine.observing.heads import head_moments
from headgauge.engine.running.passes import Passes, position_budget
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.choice import MetricFunction, choose_metrics
from headgauge.engine.scoring.scorer import Metric
from headgauge.engine.variants.replacement import check_mode
from headgauge.errors import HeadgaugeError, Unsupported, check_positive
from headgauge.gauge.flip import flip_experiment
from headgauge.geometry.survey import survey
from headgauge.heads import all_heads
from headgauge.probes.behaviour import redundancy, watched_inputs
from headgauge.probes.markers import with_markers
from headgauge.probes.pattern_examples import pattern_examples
from headgauge.probes.patterns import pattern_scores
from headgauge.probes.plan import ProbePlan, plan_probes, sweep_probes
from headgauge.probes.roles import evidence, roles_from_ablation, roles_from_patterns
from headgauge.probes.table import SweptProbe, probe_table, probes_in_main_data
from headgauge.results.ablation import Ablation
from headgauge.results.gauge import GaugeSweep
from headgauge.results.geometry import Geometry
from headgauge.results.layers import measured
from headgauge.results.probes import PatternExample, Redundancy
from headgauge.spelling import option

MetricChoice: TypeAlias = str | MetricFunction | None
Found: TypeAlias = dict[str, Any]  # Sections of the results, by name.
# Short windows, since many small examples correct the gradient better than a few large ones.
_SAMPLE_TOKENS, _SAMPLE_LENGTH, _SAMPLE_EXACT = 10_000, 32, 6
_SAMPLE_MOMENTS = 32  # Windows for the response signature, which needs no interval.


@dataclass(frozen=True, kw_only=True)
class Audit:
    """What an audit is asked for. Without `draws`, it leaves the gauge experiment out."""

    mode: str
    higher_is_better: bool
    skip_probe: bool
    fold_norms: bool
    metric: MetricChoice = None
    probes: Data | None = None
    markers: Mapping[str, int] | None = None
    probe_batches: int | None = None
    exact: int | None = None
    draws: int | None = None

    def __post_init__(self) -> None:
        check_mode(self.mode)
        check_positive(draws=self.draws, exact=self.exact)
        if self.skip_probe and (self.probes is not None or self.markers):
            raise HeadgaugeError(
                f"{option('skip_probe', True)} leaves no place for {option('probes')} or "
                f"{option('markers')}."
            )

    def prepare(self, job: Job, data: Data | None) -> "Prepared":
        """Read and check all the data, before any long work."""
        main, metrics, plan, exact = None, None, ProbePlan(), self.exact
        with job.optional("ablation"):
            check_mode(self.mode, job.model)
            reader = job
            if data is None and self._affords_more_sample(job):
                more = replace(job.data_options, sample_tokens=_SAMPLE_TOKENS)
                more = replace(more, sample_length=_SAMPLE_LENGTH)
                reader, exact = replace(job, data_options=more), exact or _SAMPLE_EXACT
            main = with_markers(reader.read(data), self.markers)
            metrics = self._metrics(main)
        if self.skip_probe:
            job.skip("probes", f"{option('skip_probe', True)} was given.")
        else:
            with job.optional("probes"):
                check_mode(self.mode, job.model)
                options = job.data_options
                plan = plan_probes(job.model, self.probes, options, self.probe_batches, main)
        job.note(*plan.notes)
        return Prepared(main, metrics, plan, exact)

    def measure(self, job: Job, prepared: "Prepared") -> Found:
        """The quick and telling parts come first, and each says at once what it found."""
        found = job.announce(patterns_on_dup(job, prepared.plan))
        model, second_moments = job.model, moments(job)
        geometry = job.section(
            "geometry",
            Geometry,
            lambda: survey(model, fold_norms=self.fold_norms, moments=second_moments),
        )
        found |= job.announce({"geometry": geometry})
        found = sweeps(job, prepared, self.mode, self.exact, found)
        if draws := self.draws:
            found["gauge"] = job.section(
                "gauge",
                GaugeSweep,
                lambda: flip_experiment(model, draws=draws, seed=job.seed, moments=second_moments),
            )
        return found

    def _metrics(self, data: Dataset) -> tuple[Metric, ...]:
        return choose_metrics(self.metric, data, higher_is_better=self.higher_is_better)

    def _affords_more_sample(self, job: Job) -> bool:
        """The whole sample takes many times as long, unless the gradient speaks for most of it."""
        if job.model.own_data or self.markers or job.data_options.limit:
            return False
        sample = read_data(None, job.model.spec, job.data_options)
        return is_differentiable(job.model, sample, self._metrics(sample)[0])


@dataclass(frozen=True)
class Prepared:
    main: Dataset | None
    metrics: tuple[Metric, ...] | None
    plan: ProbePlan
    exact: int | None  # For the main data.


def moments(job: Job) -> dict[int, Tensor] | None:
    if job.data is None or "gauge" in job.model.lacks:
        return None
    with job.timed("geometry"):
        is_sample = job.call.options.get("data") is None and not job.model.own_data
        some = evenly(job.data.size, _SAMPLE_MOMENTS if is_sample else None)
        return head_moments(
            Runner(job.model), Passes(job.data, job.data.plan(position_budget(job.model), some))
        )


def effort(job: Job, exact: int | None) -> Effort:
    return Effort(exact=exact, seed=job.seed, note=job.note)


def patterns(job: Job, data: Dataset) -> Found:
    with job.timed("roles"):
        scores, grades = pattern_scores(job.model, data)
    roles = roles_from_patterns(job.model.layers, scores)
    return {"patterns": scores, "role_grades": grades, "roles": roles}


def patterns_on_dup(job: Job, plan: ProbePlan) -> Found:
    if any("dup" in probes.masks for probes in plan.sets):
        with job.optional("patterns"):
            job.model.require("patterns")
            if plan.repeats is None:
                raise Unsupported("Pattern scores need the built-in probe dup.")
            return patterns(job, plan.repeats.dataset(job.model.spec))
    return {}


def backups(
    job: Job, engine: Engine, plan: ProbePlan, ablation: Ablation | None
) -> Redundancy | None:
    if not ablation or len(engine.heads) < max(len(all_heads(job.model.layers)), 2):
        return None
    with job.timed("redundancy"), job.optional("redundancy"):
        inputs = watched_inputs(engine.data, plan.repeats)
        return redundancy(engine, inputs, measured(ablation.delta))
    return None


def sweeps(job: Job, prepared: Prepared, mode: str, exact: int | None, so_far: Found) -> Found:
    """Adds the main sweep, with the probes that ride on it, and the other probes."""
    found, plan = dict(so_far), prepared.plan
    swept: dict[str, SweptProbe] = {}
    if prepared.metrics and (data := job.data):
        with job.timed("ablation"):
            engine = job.engine(data, prepared.metrics, mode)
            by_mask = whole_sweep(engine, effort(job, prepared.exact))
            swept = probes_in_main_data(engine, by_mask)
        found |= job.announce({"ablation": by_mask.get(MAIN)})
        found["prompts"] = prompt_rows(engine)
        if job.command != "probe":
            found["redundancy"] = backups(job, engine, plan, found["ablation"])
        found["pattern_examples"] = job.section(
            "pattern_examples",
            tuple[PatternExample, ...],
            lambda: pattern_examples(job.model, data),
        )
    if not plan.sets and not swept:
        return found
    with job.timed("probes"):
        swept |= sweep_probes(
            plan, lambda own: job.engine(own, choose_metrics(None, own), mode), effort(job, exact)
        )
        found["probes"] = table = probe_table(swept, found.get("ablation"))
    if "dup" not in table:
        job.skip("roles", "Roles are found on the probe dup, which was not run.")
        return found
    with job.timed("roles"):
        roles = found.get("roles") or roles_from_ablation(job.model.layers, table["dup"])
        by_role = evidence(roles, swept["dup"], table["dup"], seed=job.seed)
    return found | {"roles": roles, "role_evidence": by_role}
