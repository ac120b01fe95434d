"""Reads a model's output as that of the task which the user named, if it can be read so."""

from collections.abc import Mapping
from typing import Any

import torch

from headgauge.batch import Inputs
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.library import is_transformers
from headgauge.models.attached.readout import (
    ModelCall,
    Readout,
    leak_from_later_tokens,
    one_row_per_example,
)
from headgauge.spelling import option
from headgauge.tasks import Targets, Task


def as_declared(
    model: Any, task: Task, outputs: Mapping[str, ModelCall], inputs: Inputs
) -> Readout:
    """Returns the readout of the first of the model's named `outputs` that suits `task`."""
    if task.has_decoder != ("decoder_input_ids" in inputs) and task.predicts_tokens:
        why = "it predicts a second sequence"
        if task.has_decoder:
            why = "that takes a model with the inputs input_ids and decoder_input_ids"
        raise cannot_do(model, task, why)
    misfits = []
    for name, run in outputs.items():
        shape = run(inputs).shape
        needed = _what_is_lacking(task, shape, inputs)
        if needed is None:
            notes = _check_direction(model, task, run, inputs)
            return Readout(_shaped_for(task, run), task, declaration(task), notes=notes)
        sizes = ", ".join(["batch", *map(str, shape[1:])])
        misfits.append(f"that takes {needed}, and it gives {name} of the shape [{sizes}]")
    raise cannot_do(model, task, misfits[0] if misfits else "it has no task head")


def declaration(task: Task) -> str:
    """Returns the reason for a task that the user named, as a clause."""
    return f"{option('task', task.name)} says so"


def cannot_do(model: Any, task: Task, why: str) -> HeadgaugeError:
    return HeadgaugeError(
        f"{type(model).__name__} cannot be scored with {option('task', task.name)} "
        f"({task.description}): {why}."
    )


def _what_is_lacking(task: Task, shape: torch.Size, inputs: Inputs) -> str | None:
    """Returns the output that `task` takes, in words, or None if an output of `shape` will do."""
    if task.targets in (Targets.NONE, Targets.UNKNOWN):
        return None
    if task.targets is Targets.CLASS:
        fits = len(shape) == 2 and shape[1] > 1
        return None if fits else "two or more logits for each example"
    if task.is_pooled:
        return None if len(shape) <= 2 else "one row of numbers for each example"
    tokens = inputs.get("decoder_input_ids" if task.has_decoder else "input_ids")
    if task.targets is Targets.TAGS and "features" in inputs:
        tokens = inputs["features"][..., 0]
    has_row_per_token = tokens is not None and shape[:-1] == tokens.shape
    if task.targets is Targets.SPAN:
        fits = has_row_per_token and shape[-1] == 2
        return None if fits else "a start and an end logit at each token"
    return None if has_row_per_token and shape[-1] > 1 else "two or more logits at each token"


def _shaped_for(task: Task, run: ModelCall) -> ModelCall:
    """Returns `run` with one row for each example, unless the task has a target in the text."""
    if task.scores_positions or task.targets is Targets.SPAN:
        return run

    def rows(inputs: Inputs) -> torch.Tensor:
        output = run(inputs)
        if task.targets is Targets.NONE and output.ndim == 3:
            return one_row_per_example(output, inputs)
        return output.reshape(len(output), -1)

    return rows


def _check_direction(model: Any, task: Task, run: ModelCall, inputs: Inputs) -> tuple[str, ...]:
    """Refuses a language model whose class and behaviour both contradict `task`, and gives notes.

    Behaviour alone is no ground, since a causal model's mask may be finite.
    """
    if not (task.causal or task.hides_tokens):
        return ()
    leak = leak_from_later_tokens(run, inputs)
    if is_transformers(model):
        if model.get_output_embeddings() is None and not model.can_generate():
            raise cannot_do(model, task, "its logits are not those of its vocabulary")
        if task.causal and leak and not model.can_generate():
            raise cannot_do(model, task, "it sees the token that it would have to predict")
        if task.hides_tokens and not leak and model.can_generate():
            raise cannot_do(model, task, "it predicts the next token, and not a hidden one")
    if not (task.causal and leak):
        return ()
    return (
        f"In {type(model).__name__}, later tokens change earlier outputs (by {leak:.1g} of their "
        "size), so it sees something of the token that it predicts, and its loss may be too low.",
    )
