"""The data of a pruning run."""

from dataclasses import replace

from headgauge.api.job import Job
from headgauge.data.dataset import Dataset
from headgauge.data.read import Data, read_data
from headgauge.data.tokens import next_token
from headgauge.engine.running.fit import fitted
from headgauge.engine.scoring.choice import MetricFunction
from headgauge.errors import Unsupported
from headgauge.pruning.calibrating.sampling import SOURCE, can_sample, sample_text
from headgauge.pruning.calibrating.splits import (
    TEXT_WINDOWS,
    Calibration,
    gaps_for_neurons,
    loss_metrics,
    positions_for_neurons,
    set_apart,
    with_text_sizes,
)
from headgauge.spelling import option

_SAMPLED_TOKENS = 16384
# Of the samples on which a model that is calibrated on the user's data is also judged.
_SECOND_TOKENS, _SECOND_LEAST_LENGTH = 2048, 32


def read_calibration(
    job: Job,
    data: Data | None,
    eval_data: Data | None,
    metric: str | MetricFunction | None,
    *,
    higher_is_better: bool,
    neurons: bool,
) -> tuple[Dataset, Calibration]:
    """All that is offered for calibration, and what becomes of it."""
    model, offered, held_out = job.model, None, None
    sized = with_text_sizes(model, job.data_options, neurons=neurons)
    job = replace(job, data_options=replace(sized, pairs_apart=True))
    samples = can_sample(model) and not model.own_data
    if data is not None or not samples:
        offered = job.read(data)
    if data is None and not samples and not model.own_data:
        job.note("What is chosen on the small bundled sample may not suit your own data.")
    if eval_data is not None:
        reading = replace(job.data_options, batches=None, text_windows=TEXT_WINDOWS // 2)
        held_out = fitted(model, read_data(eval_data, (offered or model).spec, reading))
        known = offered.notes if offered else ()
        job.note(*(f"Evaluation data: {note}" for note in held_out.notes if note not in known))
    if offered is None:  # A metric that does not suit is refused before the wait.
        for like in filter(None, (Dataset.of([next_token([0, 0])], model.spec, SOURCE), held_out)):
            loss_metrics(like, metric)
        offered = _sampled(job, max(_SAMPLED_TOKENS, neurons and positions_for_neurons(model)))
    if held_out and held_out.fingerprint == offered.fingerprint:
        job.note("The evaluation data is the calibration data, so the figures flatter the model.")
    own, evaluation = set_apart(model, offered, held_out)
    job.note(*gaps_for_neurons(model, own) if neurons else ())
    return offered, Calibration(
        data=own,
        evaluation=evaluation,
        metrics=loss_metrics(evaluation, metric, higher_is_better=higher_is_better),
        calibration_metric=loss_metrics(own, metric, higher_is_better=higher_is_better)[0],
        own_text=_second_text(job, evaluation) if samples and data is not None else None,
    )


def _sampled(job: Job, n_tokens: int) -> Dataset:
    with job.timed("sampling"):
        sampled = sample_text(job.model, job.data_options, n_tokens)
    job.show(sampled)
    job.note(
        "The model is calibrated on text that it sampled itself, which keeps it broad. For one "
        f"kind of text, pass that as {option('data')}."
    )
    return sampled


def _second_text(job: Job, evaluation: Dataset) -> Dataset | None:
    """As long as the examples that it is set against, since damage varies with the position."""
    options = replace(job.data_options, batches=None)
    longest = max(*evaluation.lengths, _SECOND_LEAST_LENGTH)
    try:
        with job.timed("sampling"):
            return sample_text(job.model, options, _SECOND_TOKENS, longest)
    except Unsupported as reason:
        job.note(f"{reason} The figures are given on your data alone.")
        return None
