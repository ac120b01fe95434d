"""Checks that a model runs on data as it will be batched: at its lengths, and with its padding."""

from dataclasses import replace

from headgauge.batch import Inputs
from headgauge.data.dataset import Dataset
from headgauge.engine.scoring.choice import scored_task
from headgauge.errors import HeadgaugeError, first_line
from headgauge.models.attached.context import failure, shown_limit
from headgauge.models.attached.model import Attached
from headgauge.progress import say
from headgauge.spelling import option
from headgauge.tasks import Targets
from headgauge.tolerances import pass_tolerance, relative_error


def why_not(model: Attached, inputs: Inputs) -> str | None:
    """Returns why the model does not run on `inputs`, as a clause, or None if it does."""
    with model.evaluating():
        error = failure(model.module, model.run, inputs)
        if error is None:
            return None
        length = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
        limit = shown_limit(model.module, model.run, model.example, length)
    if limit is None:
        return first_line(error)
    return (
        f"it fails on {length} tokens and runs on at most {limit}; shorten the rows, or for text "
        f"use {option('seq_len', limit)}"
    )


def fitted(model: Attached, data: Dataset) -> Dataset:
    """Returns `data` with the task that its labels show, and unpadded if padding does harm.

    Data that the model cannot run on is refused. The shortest example is tried beside the
    longest, since a model may change its ways only beyond some length.
    """
    if model.switch:
        return data
    data = _with_task_settled(data)
    longest = max(range(data.size), key=data.lengths.__getitem__)
    shortest = min(range(data.size), key=data.lengths.__getitem__)
    if reason := why_not(model, data.batch([longest]).inputs):
        raise HeadgaugeError(f"The model cannot run on {data.source} ({reason}).")
    batches_for_both = data.plan(2 * data.lengths[longest], {longest, shortest})
    is_ever_padded = data.shapes[longest] != data.shapes[shortest] and len(batches_for_both) == 1
    if not is_ever_padded or _padding_is_harmless(model, data, longest, shortest):
        return data
    say("A batch holds only examples of one length, since padding changes this model's output.")
    return replace(data, spec=replace(data.spec, takes_padding=False))


def _with_task_settled(data: Dataset) -> Dataset:
    """Fixes the task, so that a part of the data with only some of the labels is scored alike."""
    spec = data.spec
    task = scored_task(data)
    if data.get(0).targets is None or (task == spec.task and not spec.may_be_logit):
        return data
    reason = spec.task_reason
    if task != spec.task:
        labels = "are all 0 or 1" if task.targets is Targets.YES_OR_NO else "go outside 0 to 1"
        reason = f"it gives one number for each example, and the labels {labels}"
    return replace(data, spec=replace(spec, task=task, task_reason=reason, may_be_logit=False))


def _padding_is_harmless(model: Attached, data: Dataset, longest: int, shortest: int) -> bool:
    padded = {key: rows[1:] for key, rows in data.batch([longest, shortest]).inputs.items()}
    outputs = []
    with model.evaluating():
        for inputs in (data.batch([shortest]).inputs, padded):
            if failure(model.module, lambda x: outputs.append(model.run(x)), inputs):
                return False
    alone, with_padding = (output.nan_to_num(0, 0, 0) for output in outputs)
    error = relative_error(with_padding[:, : alone.shape[1]], alone)
    return not error > pass_tolerance(alone.dtype)
