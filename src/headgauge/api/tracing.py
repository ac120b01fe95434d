"""Defines `trace`, which shows how heads and MLPs work together on one task."""

from dataclasses import replace
from functools import partial
from typing import Unpack

from headgauge.ablation.prompts import prompt_rows
from headgauge.api.calls import Request, public_function
from headgauge.api.evaluating import read_evaluation, without_evaluation
from headgauge.api.job import Job
from headgauge.api.output import check_out
from headgauge.api.sections import MetricChoice, SectionsByName, patterns
from headgauge.api.starting import running
from headgauge.circuits import builtin_prompts, mib
from headgauge.circuits.paths import EdgeOrder
from headgauge.circuits.positions import with_positions
from headgauge.circuits.trace import TaskRows, Tracer, check_task
from headgauge.data.dataset import Dataset
from headgauge.data.read import Data
from headgauge.engine.scheduling import workers
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.graph import Graph
from headgauge.errors import HeadgaugeError, Unsupported
from headgauge.models.loading.opening import Model
from headgauge.options import Options
from headgauge.probes import builtin
from headgauge.report.results import Results
from headgauge.report.saving import save_files
from headgauge.spelling import option


@public_function
def trace(
    model: Model,
    data: Data | None = None,
    *,
    eval_data: Data | None = None,
    metric: MetricChoice = None,
    higher_is_better: bool = False,
    edges: int = 50,
    steps: int = 240,
    positions: bool = True,
    **options: Unpack[Options],
) -> Results:
    """Finds the circuit by which a language model does a task: which heads and MLPs feed which.

    `data` is a table with the columns `prompt`, `counterfactual` (a like prompt without the cue),
    `answer`, and optionally `distractor` (a wrong answer). The default is a built-in task of
    finding the indirect object.

    An *edge* is one part's output, as one later part reads it, and a *circuit* is the first so many
    edges of a ranking. The ranking is learned, so that each circuit alone behaves like the whole
    model. `results.circuit` says how close each comes, on `eval_data` or else on a random half of
    `data`, which then ranks nothing. With `out`, every edge's rank is in `circuit-mib.json`.
    """
    request = Request.of(trace, locals())
    for name, number in {"edges": edges, "steps": steps}.items():
        if number < 0:
            raise HeadgaugeError(f"{option(name)} must be zero or more, not {number}.")
    check_out(request.options, [mib.FILE_NAME])
    with running("trace", model, request) as job:
        dataset = _read_task(job, data)
        evaluation = None if eval_data is None else read_evaluation(job, eval_data, dataset)
        check_task(dataset)
        if evaluation:
            check_task(evaluation)
            dataset = without_evaluation(job, dataset, evaluation)
        metrics = choose_metrics(metric, dataset, higher_is_better=higher_is_better)[:1]
        job = job.with_data(dataset, resumable=True)
        engine = job.engine(dataset, metrics, "resample")
        if evaluation:
            # This refuses a metric that does not also suit the evaluation data.
            choose_metrics(metric or metrics[0].info.name, evaluation)
            ranking_rows = TaskRows(engine, range(dataset.size))
            held_out = TaskRows(job.engine(evaluation, metrics, "resample"), range(evaluation.size))
        else:
            ranking_ids, held_out_ids = dataset.split(dataset.size // 2, job.seed)
            ranking_rows = TaskRows(engine, ranking_ids)
            held_out = TaskRows(engine, held_out_ids)
        sections: SectionsByName = {"prompts": prompt_rows(engine)}
        if workers.rank() == 0:  # The work cannot be shared.
            tracer = Tracer(
                ranking_rows=ranking_rows,
                held_out=held_out,
                n_exact=edges,
                n_steps=steps,
                seed=job.seed,
                note=job.note,
                skip=job.skip,
                export=partial(_save_for_mib, job),
            )
            with job.timed("circuit"):
                circuit = tracer.run()
            if circuit.edges:
                circuit = replace(circuit, roles=_pattern_roles(job))
            sections["circuit"] = circuit
            if positions:
                job.hand_over(sections, pending="by_position")
                with job.optional("by_position"), job.timed("positions"):
                    sections["circuit"] = with_positions(circuit, engine, ranking_rows.ids)
        return job.finish(**sections)


def _pattern_roles(job: Job) -> dict[str, str] | None:
    """Returns the role that each head's attention shows on repeated tokens, if it shows one."""
    spec = job.model.spec
    with job.optional("roles"):
        if "dup" in builtin.available(spec):
            repeats = builtin.ProbeMaker(spec, count=None, seed=job.seed).repeats()
            roles = patterns(job, repeats.dataset(spec))["roles"]
            # Most heads are sinks on some text, so that says nothing of their part in a circuit.
            return {head: role for role, heads in roles.items() if role != "sink" for head in heads}
    return None


def _save_for_mib(job: Job, graph: Graph, order: EdgeOrder, n_in_circuit: int) -> None:
    if job.out:
        with job.optional(mib.FILE_NAME):
            text = mib.to_mib(graph, order, n_in_circuit)
            save_files(job.out, {mib.FILE_NAME: text.encode()})


def _read_task(job: Job, data: Data | None) -> Dataset:
    job.model.require("tap")
    if not job.model.spec.task.predicts_tokens:
        raise Unsupported("A task is made of prompts and answers, so it needs a language model.")
    if data is not None:
        return job.read(data)
    rows = builtin_prompts.indirect_objects(job.model.spec, job.seed)
    return job.read(rows, builtin_prompts.SOURCE)
