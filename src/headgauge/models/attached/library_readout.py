"""Infers the task of a transformers model, from the names and shapes of its outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headgauge import tasks
from headgauge.batch import Inputs
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.declared import as_declared, cannot_do
from headgauge.models.attached.library import transformers_call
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
from headgauge.models.attached.sentence_files import EMBEDDER, SourceFiles, embedder_around
from headgauge.models.attached.sentences import sentence_readout
from headgauge.spelling import option
from headgauge.tasks import Targets, Task

_NOT_FROM_A_TASK_HEAD = ("hidden_state", "hidden_states", "pooler_output", "loss")
_LOGITS_OF_A_SPAN = ["start_logits", "end_logits"]
_SETTINGS_OF_CROSS_ENCODERS = ("sbert_ce_default_activation_function", "sentence_transformers")


def library_readout(model: Any, inputs: Inputs, output: Any, task: Task | None) -> Readout:
    """Returns the readout of a model that has made the named `output` of `inputs`.

    The user's `task` comes first, then the model's sentence-transformers files, then the head of
    its class, and without any of those the embedding of its base model.
    """
    n_rows = len(next(iter(inputs.values())))
    names = _names_of_head_outputs(model, output, n_rows)
    if task and task.targets is not Targets.NONE:
        return as_declared(model, task, _outputs_for(task, model, names), inputs)
    has_head = bool(names)
    head_was_added = has_head and _class_was_changed(model)
    files = SourceFiles.of(model.config)
    library_class = files.library_class() if "input_ids" in inputs else None
    if library_class == EMBEDDER and (task or not head_was_added):
        return sentence_readout(embedder_around(model, files))

    if has_head:
        head = _task_head(model, inputs, output, names)
        if not task or head.task is task:
            notes = (_note_on_added_head(model),) if head_was_added and not task else ()
            return replace(head, notes=head.notes + notes)
    elif library_class and not task:
        raise HeadgaugeError(
            f"{files.source} is a {library_class} of sentence-transformers, whose last modules "
            f"headgauge cannot score; {option('task', 'embed')} scores the transformer under them."
        )
    base = model if "last_hidden_state" in output else model.base_model
    if "last_hidden_state" not in transformers_call(base)(inputs):
        raise cannot_do(model, tasks.EMBED, "it returns no hidden states; load its encoder alone")
    readout = _plain_embedding(base, inputs)
    if not files.fetch_failed:
        return readout
    note = (
        f"The files of {files.source} could not be fetched, so it is not known whether they ask "
        "for another pooling."
    )
    return replace(readout, notes=(note,))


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


def _class_was_changed(model: Any) -> bool:
    """Returns whether the caller loaded a checkpoint into another class than it was saved from."""
    stored = model.config.architectures
    was_chosen_by_us = "headgauge_source" in vars(model)
    return bool(stored) and type(model).__name__ not in stored and not was_chosen_by_us


def _note_on_added_head(model: Any) -> str:
    return (
        f"The checkpoint of this {type(model).__name__} was saved from "
        f"{model.config.architectures[0]}. If its task head is new and has not been trained, "
        f"{option('task', 'embed')} scores the embedding under it."
    )


def _outputs_for(task: Task, model: Any, names: list[str]) -> dict[str, ModelCall]:
    """Returns a call for each output that a declared task might mean, under its name."""
    call = transformers_call(model)
    if task.targets is Targets.UNKNOWN:
        return {"its output": _side_by_side(call, names or ["last_hidden_state"])}
    if names == _LOGITS_OF_A_SPAN:
        return {"start and end logits": _start_and_end(call)}
    return {name: _one_output(call, name) for name in names if name.endswith("logits")}


def _one_output(call: Callable[[Inputs], Any], name: str) -> ModelCall:
    return lambda inputs: call(inputs)[name]


def _start_and_end(call: Callable[[Inputs], Any]) -> ModelCall:
    def stacked(inputs: Inputs) -> Tensor:
        outputs = call(inputs)
        return torch.stack([outputs[name] for name in _LOGITS_OF_A_SPAN], dim=-1)

    return stacked


def _side_by_side(call: Callable[[Inputs], Any], names: list[str]) -> ModelCall:
    def joined(inputs: Inputs) -> Tensor:
        outputs = call(inputs)
        return torch.cat([outputs[name].reshape(len(outputs[name]), -1) for name in names], dim=1)

    return joined


def _task_head(model: Any, inputs: Inputs, output: Any, names: list[str]) -> Readout:
    """Returns the readout of a task head, whose outputs have these `names`."""
    call = transformers_call(model)
    token_shape = inputs["input_ids"].shape if "input_ids" in inputs else None
    if names == _LOGITS_OF_A_SPAN and output["start_logits"].shape == token_shape:
        reason = "it gives a start and an end logit at each token"
        return Readout(_start_and_end(call), tasks.SPAN, reason)
    if len(names) == 1 and names[0].endswith("_embeds") and output[names[0]].ndim == 2:
        return Readout(_one_output(call, names[0]), tasks.EMBED, f"it returns {names[0]}")
    if "logits" in names:
        readout = _from_logits(model, _one_output(call, "logits"), inputs, output["logits"].shape)
        if readout:
            return readout
    return as_unknown_task(model, _side_by_side(call, names), " and ".join(names))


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


def _plain_embedding(base: Any, inputs: Inputs) -> Readout:
    """Returns the readout of a base model whose files name no pooling."""
    call = transformers_call(base)

    def embedding_by(run: ModelCall, description: str) -> Readout:
        reason = f"it has no task head, so {description} is its embedding"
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
