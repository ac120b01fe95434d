"""Infers the task of a transformers model, from the names and shapes of its outputs."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headgauge import tasks
from headgauge.batch import Inputs
from headgauge.models.attached.library import transformers_call
from headgauge.models.attached.pooling import SentenceRecipe
from headgauge.models.attached.readout import (
    ModelCall,
    Readout,
    as_classifier,
    as_language_model,
    as_tagger,
    as_unknown_task,
    leak_from_later_tokens,
    one_row_per_example,
)
from headgauge.models.attached.sentences import read_recipe

_NOT_FROM_A_TASK_HEAD = ("hidden_state", "hidden_states", "pooler_output", "loss")
_SETTINGS_OF_CROSS_ENCODERS = ("sbert_ce_default_activation_function", "sentence_transformers")


def library_readout(model: Any, inputs: Inputs, output: Any) -> Readout:
    """Returns the readout of a model that has made the named `output` of `inputs`.

    The pooling that its sentence-transformers files ask for comes first, then a trained task head,
    and without either the embedding of its base model.
    """
    n_rows = len(next(iter(inputs.values())))
    head_outputs = _names_of_head_outputs(model, output, n_rows)
    is_untrained = bool(head_outputs) and _head_is_untrained(model)
    has_trained_head = bool(head_outputs) and not is_untrained

    # A head that the folder does not name was put on later, and is what its user means.
    head_was_added = has_trained_head and not _has_stored_class(model)
    recipe = None
    notes: tuple[str, ...] = ()
    if "input_ids" in inputs and not head_was_added:
        recipe, notes = read_recipe(model.config, required=not head_outputs)

    if recipe:
        readout = _sentence_embedding(model.base_model, recipe)
    elif has_trained_head:
        return _task_head(model, inputs, output, head_outputs)
    else:
        base = model if "last_hidden_state" in output else model.base_model
        readout = _plain_embedding(base, inputs)
    if is_untrained:
        notes += (
            f"The task head of {type(model).__name__} looks randomly initialised, so the "
            "embedding under it is scored.",
        )
    return replace(readout, notes=notes)


def _names_of_head_outputs(model: Any, output: Any, n_rows: int) -> list[str]:
    """Returns the names of the outputs that come from a task head, and have a row per example."""
    names = []
    for name, value in output.items():
        if not isinstance(value, Tensor) or name.endswith(_NOT_FROM_A_TASK_HEAD):
            continue
        if value.is_floating_point() and value.shape[:1] == (n_rows,):
            names.append(name)
    is_base_model = "last_hidden_state" in output and model.base_model is model
    if is_base_model:  # It may return inner values under any name.
        return [name for name in names if name.endswith(("logits", "_embeds"))]
    return names


def _has_stored_class(model: Any) -> bool:
    """Returns whether the model's class is one that its checkpoint was saved from."""
    return type(model).__name__ in (model.config.architectures or ())


def _head_is_untrained(model: Any) -> bool:
    """Returns whether the checkpoint's class had no such head, and its weights look fresh."""
    if not model.config.architectures or _has_stored_class(model):
        return False
    in_base = {id(parameter) for parameter in model.base_model.parameters()}
    head_parameters = [p for p in model.parameters() if id(p) not in in_base]
    biases = [parameter for parameter in head_parameters if parameter.ndim == 1]
    if biases:  # They start at zero, and a single step of training moves them.
        return not biases[-1].any()
    initial_std = getattr(model.config, "initializer_range", 0.02)
    return any(_has_std(weight, initial_std) for weight in head_parameters)


def _has_std(weight: Tensor, std: float) -> bool:
    """Returns whether the spread of `weight` is within three standard errors of `std`."""
    relative_standard_error = 1 / math.sqrt(2 * weight.numel())
    return abs(float(weight.float().std()) / std - 1) < 3 * relative_standard_error


def _task_head(model: Any, inputs: Inputs, output: Any, names: list[str]) -> Readout:
    """Returns the readout of a trained task head, whose outputs have these `names`."""
    call = transformers_call(model)
    token_shape = inputs["input_ids"].shape if "input_ids" in inputs else None

    def start_and_end(x: Inputs) -> Tensor:
        outputs = call(x)
        return torch.stack([outputs.start_logits, outputs.end_logits], dim=-1)

    def all_side_by_side(x: Inputs) -> Tensor:
        outputs = call(x)
        return torch.cat([outputs[name].reshape(len(outputs[name]), -1) for name in names], dim=1)

    if names == ["start_logits", "end_logits"] and output.start_logits.shape == token_shape:
        return Readout(start_and_end, tasks.SPAN, "it gives a start and an end logit at each token")
    if len(names) == 1 and names[0].endswith("_embeds") and output[names[0]].ndim == 2:
        return Readout(lambda x: call(x)[names[0]], tasks.EMBED, f"it returns {names[0]}")
    if "logits" in names:
        readout = _from_logits(model, lambda x: call(x)["logits"], inputs, output["logits"].shape)
        if readout:
            return readout
    return as_unknown_task(model, all_side_by_side, " and ".join(names))


def _from_logits(
    model: Any, logits: ModelCall, inputs: Inputs, shape: torch.Size
) -> Readout | None:
    """Returns the readout that the shape of the logits stands for, or None for an unknown one."""
    if len(shape) == 2 and not _width_follows_input(logits, inputs, shape):
        return _from_logits_of_example(model.config, logits, shape[1])
    if len(shape) != 3:
        return None
    predicts_tokens = model.get_output_embeddings() is not None or model.can_generate()
    if predicts_tokens and model.config.is_encoder_decoder:
        return Readout(logits, tasks.SEQ2SEQ, "its decoder predicts tokens from its encoder")
    if "input_ids" not in inputs:
        return None
    if predicts_tokens:
        leak = leak_from_later_tokens(logits, inputs)
        return as_language_model(model, logits, leak, may_be_causal=model.can_generate())
    if shape[:2] == inputs["input_ids"].shape:
        return as_tagger(logits, shape[2])
    return None


def _width_follows_input(logits: ModelCall, inputs: Inputs, shape: torch.Size) -> bool:
    """Returns whether there is a logit for each token or choice, and not for each class."""
    ids = inputs.get("input_ids")
    if ids is None or ids.shape[:2] != shape:
        return False
    if ids.ndim == 3:  # (batch, choice, seq)
        return True
    # The example may have as many tokens as there are classes, by chance.
    shorter = {key: x[:, 1:] if x.shape[:2] == shape else x for key, x in inputs.items()}
    return logits(shorter).shape != shape


def _from_logits_of_example(config: Any, logits: ModelCall, n_logits: int) -> Readout:
    if config.problem_type == "regression":
        return Readout(logits, tasks.REGRESS, "its config names the problem regression")
    if config.problem_type == "multi_label_classification":
        reason = f"its config names {n_logits} labels, each a yes or a no"
        return Readout(logits, tasks.BINARY, reason)
    if n_logits > 1:
        return as_classifier(logits, n_logits)
    if any(hasattr(config, name) for name in _SETTINGS_OF_CROSS_ENCODERS):
        return Readout(logits, tasks.BINARY, "it is a cross-encoder with one logit")
    reason = "it gives one number for each example, and its config names no problem"
    return Readout(logits, tasks.REGRESS, reason, may_be_logit=True)


def _sentence_embedding(base: Any, recipe: SentenceRecipe) -> Readout:
    call = transformers_call(base)
    return Readout(
        lambda x: recipe(call(x).last_hidden_state, x.get("attention_mask")),
        tasks.EMBED,
        f"its sentence-transformers files say to {recipe.description}",
        max_length=recipe.max_length,
    )


def _plain_embedding(base: Any, inputs: Inputs) -> Readout:
    """Returns the readout of a base model whose files name no pooling."""
    call = transformers_call(base)

    def embedding_by(run: ModelCall, description: str) -> Readout:
        reason = f"it has no trained task head, so {description} is its embedding"
        return Readout(run, tasks.EMBED, reason)

    # A pooler with weights of its own is often untrained.
    if "pooler_output" in call(inputs) and getattr(base, "pooler", None) is None:
        return embedding_by(lambda x: call(x).pooler_output.flatten(1), "its pooled output")
    if any(name.endswith("cls_token") for name, _ in base.named_parameters()):
        return embedding_by(
            lambda x: call(x).last_hidden_state[:, 0], "the state of its class token"
        )
    return embedding_by(
        lambda x: one_row_per_example(call(x).last_hidden_state, x), "the mean of its last states"
    )
