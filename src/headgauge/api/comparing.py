"""Defines `compare`, which matches the heads of two models."""

from contextlib import suppress
from typing import Unpack

import numpy as np

from headgauge.api.calls import Request, public_function
from headgauge.api.job import Job
from headgauge.api.starting import running
from headgauge.data.dataset import Dataset
from headgauge.data.options import DataOptions
from headgauge.data.read import Data
from headgauge.engine.running.fit import why_not
from headgauge.errors import HeadgaugeError, Unsupported
from headgauge.files import PathLike
from headgauge.gauge.compare import by_behaviour, compare_models
from headgauge.heads import all_heads
from headgauge.models.attached.model import Attached
from headgauge.models.loading.opening import Model, open_model
from headgauge.options import CompareOptions, ModelOptions, select_options
from headgauge.probes import builtin
from headgauge.probes.behaviour import likeness, watched_inputs
from headgauge.probes.plan import plan_probes
from headgauge.report.results import Results
from headgauge.spelling import option


@public_function
def compare(
    a: Model,
    b: Model,
    data: Data | None = None,
    *,
    ckpt_a: PathLike | None = None,
    ckpt_b: PathLike | None = None,
    revision_a: str | None = None,
    revision_b: str | None = None,
    **options: Unpack[CompareOptions],
) -> Results:
    """Matches the heads of the models `a` and `b`, and says whether the two are the same model.

    They count as the same if they differ only by a change of weights that keeps the function, such
    as another order of heads. Heads are matched by their weights, or with `data` by how they attend
    to it. The matches and the verdict are in `results.comparison`.
    """
    request = Request.of(compare, locals())
    if data is None:
        _refuse_data_options(options)

    def open_a(model: Model, model_options: ModelOptions) -> Attached:
        return open_model(model, model_options | {"ckpt": ckpt_a, "revision": revision_a})

    with running("compare", a, request, open_a) as job:
        with job.timed("load"):
            options_of_b = {"ckpt": ckpt_b, "revision": revision_b}
            model_b = open_model(b, select_options(options, ModelOptions) | options_of_b)
        likenesses = None
        if data is not None:
            dataset = job.read(data)
            job = job.with_data(dataset, resumable=False)
            likenesses = _likeness_of_attention(job, model_b, dataset)
        with job.timed("comparison"):
            comparison = compare_models(job.model, model_b)
            if likenesses is not None:
                comparison = by_behaviour(job.model, model_b, comparison, likenesses)
        return job.finish(comparison=comparison)


def _refuse_data_options(options: CompareOptions) -> None:
    for name in select_options(options, DataOptions):
        if name != "seed":
            raise HeadgaugeError(
                f"{option(name)} does not apply to compare without {option('data')}."
            )


def _likeness_of_attention(job: Job, model_b: Attached, data: Dataset) -> np.ndarray:
    """Returns how alike each head of the job's model (rows) attends to each head of `model_b`."""
    model_a = job.model
    tokenizer_a, tokenizer_b = model_a.spec.tokenizer, model_b.spec.tokenizer
    both_have_one = tokenizer_a is not None and tokenizer_b is not None
    if both_have_one and tokenizer_a.get_vocab() != tokenizer_b.get_vocab():
        raise HeadgaugeError("The two tokenizers differ, so the models cannot see the same data.")
    repeats = None
    if all("dup" in builtin.available(model.spec) for model in (model_a, model_b)):
        with suppress(Unsupported):
            repeats = plan_probes(model_a, "dup", job.data_options, None, None).repeats
    all_inputs = watched_inputs(data, repeats)
    for inputs in all_inputs:
        reason = why_not(model_b, inputs)
        if reason:
            raise HeadgaugeError(f"{model_b.name} cannot run on {data.source} ({reason}).")
    n_heads_of_a = len(all_heads(model_a.layers))
    with job.timed("behaviour"):
        return likeness([model_a, model_b], all_inputs)[:n_heads_of_a, n_heads_of_a:]
