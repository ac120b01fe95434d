"""Measures the sections of the results that several public functions have in common."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from headgauge.ablation.assisted import Effort
from headgauge.ablation.prompts import prompt_rows
from headgauge.ablation.study import whole_sweep
from headgauge.api.job import Job
from headgauge.batch import MAIN
from headgauge.data.dataset import Dataset
from headgauge.data.sampling import take_ids
from headgauge.engine.engine import Engine
from headgauge.engine.observing.heads import HeadMeans, HeadStatistics, head_statistics
from headgauge.engine.running.passes import Passes, position_budget
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.choice import MetricFunction, choose_metrics
from headgauge.engine.scoring.scorer import Metric
from headgauge.errors import Unsupported
from headgauge.heads import all_heads
from headgauge.probes.behaviour import redundancy
from headgauge.probes.pattern_examples import pattern_examples
from headgauge.probes.patterns import pattern_scores
from headgauge.probes.plan import ProbePlan, sweep_probes
from headgauge.probes.roles import evidence, roles_from_ablation, roles_from_patterns
from headgauge.probes.table import SweptProbe, probe_table, probes_in_main_data
from headgauge.results.ablation import Ablation
from headgauge.results.probes import PatternExample, Redundancy

MetricChoice: TypeAlias = str | MetricFunction | None
SectionsByName: TypeAlias = dict[str, Any]

_SAMPLE_WINDOWS_FOR_STATISTICS = 32  # A thousand positions give a head's mean to a few percent.


@dataclass(frozen=True, kw_only=True)
class SweepInputs:
    """Holds all the data on which an audit ablates heads, read and checked."""

    main: Dataset | None  # None if only the probes can run.
    metrics: tuple[Metric, ...] | None  # For the main data.
    probes: ProbePlan
    mode: str
    # On about so many examples each head is measured exactly. None stands for all.
    exact_on_main: int | None
    exact_on_probes: int | None
    exact_for_work: int | None = None  # On the main data, if the means get fewer.


def statistics(job: Job) -> HeadStatistics | None:
    """Returns the heads' means and second moments on the job's data, if it has any to use."""
    if job.data is None or "gauge" in job.model.lacks:
        return None
    with job.timed("geometry"):
        is_bundled_sample = job.request.options.get("data") is None and not job.model.own_data
        count = _SAMPLE_WINDOWS_FOR_STATISTICS if is_bundled_sample else None
        ids = take_ids(job.data.size, count, job.seed)
        batches = job.data.plan(position_budget(job.model), ids)
        return head_statistics(Runner(job.model), Passes(job.data, batches))


def second_moments(job: Job) -> dict[int, Tensor] | None:
    """Returns the mean of `zᵀz` for each head on the job's data, if there is data to use."""
    of_heads = statistics(job)
    return of_heads.moments if of_heads else None


def effort(job: Job, exact: int | None, exact_for_work: int | None = None) -> Effort:
    return Effort(exact=exact, exact_for_work=exact_for_work, seed=job.seed, note=job.note)


def patterns(job: Job, data: Dataset) -> SectionsByName:
    """Scores the heads' attention patterns on `data`, and names the roles that those show."""
    with job.timed("roles"):
        scores, grades = pattern_scores(job.model, data)
    roles = roles_from_patterns(job.model.layers, scores)
    return {"patterns": scores, "role_grades": grades, "roles": roles}


def patterns_on_dup(job: Job, probes: ProbePlan) -> SectionsByName:
    """Returns `patterns` on the repeats of the probe `dup`, or nothing if that does not run."""
    if any("dup" in probe_set.masks for probe_set in probes.sets):
        with job.optional("patterns"):
            job.model.require("patterns")
            if probes.repeats is None:
                raise Unsupported("Pattern scores need the built-in probe dup.")
            return patterns(job, probes.repeats.dataset(job.model.spec))
    return {}


def with_sweeps(
    job: Job,
    inputs: SweepInputs,
    earlier: SectionsByName,
    *,
    measure_work: bool,
    means: HeadMeans | None = None,
) -> SectionsByName:
    """Ablates every head on the main data and on the probes, and adds that to `earlier`.

    With `measure_work`, the main data also gives the heads' work, and their backups. The heads'
    `means` on the main data save a pass over it.
    """
    sections = dict(earlier)
    sweeps: dict[str, SweptProbe] = {}
    data = job.data
    if data and inputs.metrics:
        with job.timed("ablation"):
            engine = job.engine(data, inputs.metrics, inputs.mode, means)
            on_main = effort(job, inputs.exact_on_main, inputs.exact_for_work)
            by_mask = whole_sweep(engine, on_main, with_work=measure_work)
            sweeps = probes_in_main_data(engine, by_mask)
        ablation = by_mask.get(MAIN)
        job.announce({"ablation": ablation})
        sections["ablation"] = ablation
        sections["prompts"] = prompt_rows(engine)
        if measure_work and ablation:
            sections["redundancy"] = _backups(job, engine, inputs.probes, ablation)
        sections["pattern_examples"] = job.section(
            "pattern_examples",
            tuple[PatternExample, ...],
            lambda: pattern_examples(job.model, data),
        )
    if inputs.probes.sets or sweeps:
        sections |= _probes_and_roles(job, inputs, sweeps, sections)
    return sections


def _backups(job: Job, engine: Engine, probes: ProbePlan, ablation: Ablation) -> Redundancy | None:
    """Finds the heads that back each other up, if the data reaches all heads and there are two."""
    if len(engine.heads) < max(len(all_heads(job.model.layers)), 2):
        return None
    with job.timed("redundancy"), job.optional("redundancy"):
        return redundancy(engine.keeping_constants(), probes.repeats, ablation)
    return None


def _probes_and_roles(
    job: Job, inputs: SweepInputs, sweeps_on_main: dict[str, SweptProbe], earlier: SectionsByName
) -> SectionsByName:
    """Sweeps the probes that have data of their own, and tests the roles on the probe `dup`."""

    def engine_for(probe_data: Dataset) -> Engine:
        return job.engine(probe_data, choose_metrics(None, probe_data), inputs.mode)

    with job.timed("probes"):
        on_own_data = sweep_probes(inputs.probes, engine_for, effort(job, inputs.exact_on_probes))
        sweeps = sweeps_on_main | on_own_data
        probes = probe_table(sweeps, earlier.get("ablation"))
    if "dup" not in probes:
        job.skip("roles", "Roles are found on the probe dup, which was not run.")
        return {"probes": probes}
    with job.timed("roles"):
        roles = earlier.get("roles") or roles_from_ablation(probes["dup"], sweeps["dup"])
        role_evidence = evidence(roles, sweeps["dup"], seed=job.seed)
    return {"probes": probes, "roles": roles, "role_evidence": role_evidence}
