"""Infers the task of a model that returns a bare tensor, from its shape and its last layer."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from headgauge import tasks
from headgauge.batch import Inputs
from headgauge.models.attached.context import stated_size
from headgauge.models.attached.declared import as_declared, cannot_do
from headgauge.models.attached.example_inputs import vocabulary_size
from headgauge.models.attached.library import has_towers, is_sentence_transformer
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
from headgauge.models.attached.sentences import sentence_readout
from headgauge.models.hooking.projection import all_linears
from headgauge.models.hooking.tracing import recording_flow
from headgauge.tasks import Task
from headgauge.tolerances import relative_error, step_tolerance

_WORDS_FOR_EMBEDDING_LAYERS = ("proj", "pool", "emb")


@dataclass(frozen=True)
class _LastLinear:
    """Holds what the last linear layer to run shows about a model's task."""

    gives_output: bool = False  # The model returns its result, at most as log-probabilities.
    sets_width: bool = False  # The output has its width, which is not that of the hidden states.
    is_named_for_embedding: bool = False
    n_out: int = 0
    hidden_widths: frozenset[int] = frozenset()  # What it and the linear layers before it read.

    @property
    def gives_logits(self) -> bool:
        return self.gives_output and not self.is_named_for_embedding


def module_readout(
    model: Any, call: ModelCall, inputs: Inputs, output: Tensor, task: Task | None
) -> Readout:
    """Returns the readout of `task`, or else the first that fits the `output` of `call`."""
    if has_towers(model) or is_sentence_transformer(model):
        if task not in (None, tasks.EMBED):
            raise cannot_do(model, task, "it gives only embeddings")
        if is_sentence_transformer(model):
            return sentence_readout(model)
        return Readout(call, tasks.EMBED, "it embeds texts and pictures for comparison")
    if task:
        return as_declared(model, task, {"an output": call}, inputs)

    width = output.shape[-1]
    last = _inspect_last_linear(model, call, inputs)
    if output.ndim == 1 or output.shape[1:] == (1,):
        return Readout(
            lambda x: call(x).reshape(-1, 1),
            tasks.REGRESS,
            "it gives one number for each example",
            may_be_logit=last.gives_output,
        )
    if output.ndim == 3 and "input_ids" in inputs:
        leak = leak_from_later_tokens(call, inputs)
        has_new_width = last.sets_width or width not in last.hidden_widths
        if _is_width_of_vocabulary(model, width, last) or (has_new_width and leak == 0):
            return as_language_model(model, call, leak, may_be_causal=True)
        has_row_per_token = output.shape[:2] == inputs["input_ids"].shape
        if has_row_per_token and last.gives_logits:
            return as_tagger(call, width)
    states_no_classes = getattr(model, "num_classes", None) == 0  # As timm's backbones do.
    if output.ndim == 2 and (last.sets_width or last.gives_logits) and not states_no_classes:
        return as_classifier(call, width)
    if output.ndim > 3 or (output.ndim == 3 and last.sets_width):
        return as_unknown_task(model, lambda x: call(x).flatten(1), "its output")

    reason = f"no task head was found on its output of {width} numbers"
    if output.ndim == 3:
        reason += ", averaged over positions"
    return Readout(lambda x: one_row_per_example(call(x), x), tasks.EMBED, reason)


def _is_width_of_vocabulary(model: Any, width: int, last: _LastLinear) -> bool:
    """Returns whether there is a logit for each token, also where a padded table's are cut off."""
    n_embeddings = vocabulary_size(model)
    if width in (n_embeddings, stated_size(model, ["vocab_size"])):
        return True
    return width < last.n_out == n_embeddings and last.n_out not in last.hidden_widths


def _inspect_last_linear(model: nn.Module, call: ModelCall, inputs: Inputs) -> _LastLinear:
    linears = all_linears(model)
    with recording_flow(linears) as flows:
        output = call(inputs)
    if not flows:
        return _LastLinear()
    last = linears[next(reversed(flows))]
    result = flows[last.module][-1].output
    gives_output = result is not None and _are_same_logits(result, output)

    # An MLP's last layer changes the width too, but only back to one that other layers read.
    hidden_widths = frozenset(linears[module].n_in for module in flows)
    has_new_width = last.n_out not in hidden_widths or (gives_output and last.n_out != last.n_in)
    name = next(name for name, module in model.named_modules() if module is last.module)
    return _LastLinear(
        gives_output=gives_output,
        sets_width=has_new_width and last.n_out == output.shape[-1],
        is_named_for_embedding=any(word in name.lower() for word in _WORDS_FOR_EMBEDDING_LAYERS),
        n_out=last.n_out,
        hidden_widths=hidden_widths,
    )


def _are_same_logits(result: Tensor, output: Tensor) -> bool:
    """Returns whether `output` is `result`, up to its shape, the batch axis and a log-softmax."""
    if result.numel() != output.numel():
        return False
    forms = [result.reshape(output.shape)]
    if result.ndim == 3:
        forms.append(result.transpose(0, 1).reshape(output.shape))
    forms += [form.log_softmax(-1) for form in forms]
    return any(relative_error(form, output) <= step_tolerance(output.dtype) for form in forms)
