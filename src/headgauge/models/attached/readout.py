"""Describes which task a model does, and how to get the one tensor that the task scores.

`library_readout` decides that for a transformers model, and `module_readout` for any other. The
readouts that both can arrive at are made here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from headgauge import tasks
from headgauge.batch import Inputs
from headgauge.spelling import option
from headgauge.tasks import Task
from headgauge.tolerances import relative_error, step_tolerance

# It calls a model, and returns logits, predictions or an embedding.
ModelCall = Callable[[Inputs], Tensor]


@dataclass(frozen=True)
class Readout:
    """Holds a model's task, and a call of the model that returns what the task scores."""

    run: ModelCall
    task: Task
    reason: str  # Why the model is taken to do that task, as a clause.
    notes: tuple[str, ...] = ()
    may_be_logit: bool = False  # Its one number is a regression's, unless the labels are 0 and 1.
    max_length: int | None = None  # Where the model's files set one below its config's.
    tokenizer: Any = None  # Where the model holds its own.
    prepare_text: Callable[[str, int], Inputs] | None = None  # Where its library does that.


def as_classifier(run: ModelCall, n_classes: int) -> Readout:
    return Readout(run, tasks.CLASSIFY, f"it gives a logit for each of {n_classes} classes")


def as_tagger(run: ModelCall, n_classes: int) -> Readout:
    reason = f"it gives a logit for each of {n_classes} classes at each token"
    return Readout(run, tasks.TAG, reason)


def as_language_model(
    model: nn.Module, run: ModelCall, leak: float, *, may_be_causal: bool
) -> Readout:
    """Returns the readout of a causal model if its `leak_from_later_tokens` is zero.

    Otherwise it is a masked model. That earns a note if it `may_be_causal` by all other signs.
    """
    opening = "it gives a logit for each token of its vocabulary, and later tokens"
    if leak == 0:
        return Readout(run, tasks.CAUSAL, f"{opening} leave earlier outputs alone")
    reason = f"{opening} change earlier outputs"
    if not may_be_causal:
        return Readout(run, tasks.MASKED, reason)
    note = (
        f"In {type(model).__name__}, later tokens change earlier outputs (by {leak:.1g} of their "
        "size), so it is scored as a masked language model, and not on the next token. If it is "
        "meant to be causal, its attention mask is missing or leaks, as a finite one can; "
        f"{option('task', 'causal')} scores it so all the same."
    )
    return Readout(run, tasks.MASKED, reason, notes=(note,))


def as_unknown_task(model: nn.Module, run: ModelCall, output_name: str) -> Readout:
    reason = f"its task head is of no known kind, and gives {output_name}"
    note = (
        f"No loss is known for the task head of {type(model).__name__}, so the default metric is "
        f"the change in {output_name} from the intact model's, and uses no labels. In Python, a "
        "function passed as the metric can score the task itself."
    )
    return Readout(run, tasks.OTHER, reason, notes=(note,))


def one_row_per_example(hidden: Tensor, inputs: Inputs) -> Tensor:
    """Returns the mean of a sequence's real positions, and any other output flattened."""
    if hidden.ndim != 3:
        return hidden.flatten(1)
    mask_name = "decoder_attention_mask" if "decoder_input_ids" in inputs else "attention_mask"
    if mask_name not in inputs:
        return hidden.mean(1)
    is_real = inputs[mask_name].to(hidden.device).bool()[..., None]
    # The states at padding may be NaN, which a weight of zero would not remove.
    total = hidden.where(is_real, 0).sum(1, dtype=torch.promote_types(hidden.dtype, torch.float32))
    return (total / is_real.sum(1)).to(hidden.dtype)


def leak_from_later_tokens(run: ModelCall, inputs: Inputs) -> float:
    """Measures how far other tokens in the second half move the outputs of the first half.

    Returns zero if that is no more than rounding.
    """
    changed_ids = inputs["input_ids"].clone()
    half = changed_ids.shape[1] // 2
    changed_ids[:, half:] = (changed_ids[:, half:] - 1).abs()  # Other tokens of the vocabulary.
    before = run(inputs)
    after = run(inputs | {"input_ids": changed_ids})
    error = relative_error(after[:, :half], before[:, :half])
    return 0.0 if error <= step_tolerance(before.dtype) else error
