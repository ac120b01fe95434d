"""Finds out how to call a model, what it takes and which task it does, by calling it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs, InputSpec, Modality, input_key
from headgauge.data.tokens import DEFAULT_WINDOW
from headgauge.errors import HeadgaugeError, first_line, raise_if_out_of_memory
from headgauge.models.attached.context import shown_limit, stated_limit
from headgauge.models.attached.conventions import SEQUENCE_INPUTS, Convention, find_convention
from headgauge.models.attached.declared import declaration
from headgauge.models.attached.decoding import decoder_start, language_detector
from headgauge.models.attached.example_inputs import made_up_inputs, token_id, vocabulary_size
from headgauge.models.attached.library import is_transformers, transformers_call
from headgauge.models.attached.library_readout import library_readout
from headgauge.models.attached.module_readout import module_readout
from headgauge.models.attached.readout import ModelCall, Readout
from headgauge.models.hooking.self_changes import SelfChanges
from headgauge.spelling import option
from headgauge.tasks import Targets, Task
from headgauge.tolerances import pass_tolerance, relative_error

_MODALITY_OF: dict[str, Modality] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_features": "audio",
    "input_values": "audio",
    "features": "features",
}


@dataclass(frozen=True)
class Interface:
    """Holds a way to call a model, an input on which that works, and what inputs it takes."""

    run: ModelCall
    example: Inputs  # The user's, or seeded random input that reaches every attention site.
    spec: InputSpec
    notes: tuple[str, ...]
    self_changes: SelfChanges  # Those that `run` makes stand until a block of its `undone` ends.

    def run_example(self) -> Tensor:
        return self.run(self.example)


def find_interface(
    model: Any, example: Tensor | Mapping[str, Tensor] | None = None, task: Task | None = None
) -> Interface:
    """Returns the interface of `model`, which must be `evaluating`.

    Without an `example` of its input, likely ones are tried. Without a `task`, that is inferred.
    """
    if isinstance(example, Tensor):
        example = {input_key(example): example}
    self_changes = SelfChanges(model)
    with self_changes.undone(), self_changes.watched():
        call, inputs, output = _first_call_that_runs(model, example)
        if isinstance(output, Mapping):
            readout = library_readout(model, inputs, output, task)
        else:
            readout = module_readout(model, call, inputs, output, task)
        spec = _input_spec(model, readout, inputs)
    if task:
        spec = replace(spec, task_reason=declaration(task), task_is_declared=True)
    notes = readout.notes
    if isinstance(call, Convention) and call.takes_seq_first:
        notes += (
            f"{type(model).__name__} takes (seq, batch), so its input is transposed for it; the "
            "data still has a row for each example.",
        )
    run = self_changes.kept_from(readout.run) if self_changes.were_seen else readout.run
    return Interface(run, inputs, spec, notes, self_changes)


def _first_call_that_runs(
    model: Any, example: Mapping[str, Tensor] | None
) -> tuple[Callable[[Inputs], Any], Inputs, Any]:
    """Returns a way to call the model, the inputs on which it ran, and its output."""
    if getattr(model.forward, "__func__", None) is nn.Module.forward:
        raise HeadgaugeError(
            f"{type(model).__name__} has no forward; pass a module whose forward calls its parts."
        )
    candidates = made_up_inputs(model) if example is None else [dict(example)]
    first_error = None
    for inputs in candidates:
        try:
            if is_transformers(model):
                call = transformers_call(model)
            else:
                call = find_convention(model, inputs)
            return call, inputs, call(inputs)
        except Exception as error:  # A model's own code can raise anything.
            raise_if_out_of_memory(error)
            if first_error is None:
                first_error = error
    reason = "none could be made up" if first_error is None else first_line(first_error)
    raise HeadgaugeError(
        f"{type(model).__name__} could not be run on an example input ({reason}); pass one that "
        f"it accepts as {option('example')} (a .npy file will do)."
    ) from first_error


def _input_spec(model: Any, readout: Readout, inputs: Inputs) -> InputSpec:
    config = getattr(model, "config", None)
    modalities = tuple(_MODALITY_OF[key] for key in inputs if key in _MODALITY_OF)
    task = readout.task
    width = readout.run(inputs).shape[-1] if task.takes_labels or task.predicts_tokens else None
    n_embeddings = vocabulary_size(model)
    predicts_fewer = task.predicts_tokens and (width or 0) < (n_embeddings or 0)
    # A decoder may have a vocabulary of its own.
    predicts_others = predicts_fewer or (task.has_decoder and width != n_embeddings)
    spec = InputSpec(
        task=task,
        task_reason=readout.reason,
        may_be_logit=readout.may_be_logit,
        modalities=modalities or ("features",),
        vocab_size=width if predicts_others else n_embeddings,
        n_embeddings=n_embeddings if predicts_others else None,
        max_length=_max_length(model, readout, inputs),
        n_classes=width if task.takes_labels else None,
        class_names=_class_names(config),
        pad_id=token_id(model, "pad_token_id") or 0,
        decoder_start=decoder_start(model, inputs),
        detect_language=language_detector(model),
        prepare_text=readout.prepare_text,
        takes_segments=getattr(config, "type_vocab_size", 0) > 1,
        tokenizer=readout.tokenizer,
    )
    return replace(spec, takes_padding=_ignores_padding(readout.run, inputs, spec))


def _max_length(model: Any, readout: Readout, inputs: Inputs) -> int | None:
    limits = [limit for limit in (stated_limit(model), readout.max_length) if limit]
    if limits:
        return min(limits)
    if is_transformers(model):  # Its config would state a limit, if it had one.
        return None
    return shown_limit(model, readout.run, inputs, DEFAULT_WINDOW)


def _ignores_padding(run: ModelCall, inputs: Inputs, spec: InputSpec) -> bool:
    """Returns whether a row that is padded on the right gives what it gives alone."""
    if spec.task.targets is Targets.UNKNOWN:
        return False  # Which part of its output belongs to padding is not known.
    key = next(iter(inputs))
    if key not in SEQUENCE_INPUTS:
        return True
    n_rows, length = inputs[key].shape[:2]
    n_real = length // 2
    padded = inputs[key].clone()
    padded[:, n_real:] = spec.pad_id
    attention_mask = (torch.arange(length) < n_real).long().expand(n_rows, -1)
    try:
        alone = run(inputs | {key: inputs[key][:, :n_real]})
        with_padding = run(inputs | {key: padded, "attention_mask": attention_mask})
    except Exception as error:  # A model's own code can raise anything.
        raise_if_out_of_memory(error)
        return False
    return relative_error(with_padding[:, : alone.shape[1]], alone) <= pass_tolerance(alone.dtype)


def _class_names(config: Any) -> tuple[str, ...] | None:
    """Returns the names of the classes, unless they are the placeholders of transformers."""
    name_of = getattr(config, "id2label", None) or {}
    names = tuple(str(name_of[number]) for number in sorted(name_of))
    return None if all(name.startswith("LABEL_") for name in names) else names
