"""Defines `trace`, which shows how heads and MLPs work together on one task."""

from typing import Unpack

from headgauge.ablation.prompts import prompt_rows
from headgauge.api.calls import Request, public_function
from headgauge.api.evaluating import read_evaluation, without_evaluation
from headgauge.api.job import Job
from headgauge.api.sections import MetricChoice
from headgauge.api.starting import running
from headgauge.circuits import builtin_prompts
from headgauge.circuits.trace import TaskRows, Tracer, check_task
from headgauge.data.dataset import Dataset
from headgauge.data.read import Data
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.errors import HeadgaugeError, Unsupported
from headgauge.models.loading.opening import Model
from headgauge.options import Options
from headgauge.report.results import Results
from headgauge.results.circuits import Circuit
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
    **options: Unpack[Options],
) -> Results:
    """Finds the circuit by which a language model does a task: which heads and MLPs feed which.

    `data` is a table with the columns `prompt`, `counterfactual` (a like prompt without the cue),
    `answer`, and optionally `distractor` (a wrong answer). The default is a built-in task of
    finding the indirect object.

    An *edge* is one part's output, as one later part reads it. Gradients rank all edges, and the
    best are measured by patching in their values on the counterfactual. `results.circuit` also
    says how much of the task the circuit does alone, on `eval_data` or else on a random half of
    `data`, which then ranks nothing.
    """
    request = Request.of(trace, locals())
    if edges < 0:
        raise HeadgaugeError(f"{option('edges')} must be zero or more, not {edges}.")
    with running("trace", model, request) as job:
        dataset = _read_task(job, data)
        evaluation = None if eval_data is None else read_evaluation(job, eval_data, dataset)
        check_task(dataset)
        if evaluation:
            check_task(evaluation)
            dataset = without_evaluation(job, dataset, evaluation)
        metrics = choose_metrics(metric, dataset, higher_is_better=higher_is_better)[:1]
        job = job.with_data(dataset, resumable=False)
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
        tracer = Tracer(
            ranking_rows=ranking_rows,
            held_out=held_out,
            n_exact=edges,
            note=job.note,
            skip=job.skip,
        )
        circuit = job.section("circuit", Circuit, tracer.run)
        return job.finish(circuit=circuit, prompts=prompt_rows(engine))


def _read_task(job: Job, data: Data | None) -> Dataset:
    job.model.require("tap")
    if not job.model.spec.task.predicts_tokens:
        raise Unsupported("A task is made of prompts and answers, so it needs a language model.")
    if data is not None:
        return job.read(data)
    rows = builtin_prompts.indirect_objects(job.model.spec, job.seed)
    return job.read(rows, builtin_prompts.SOURCE)
