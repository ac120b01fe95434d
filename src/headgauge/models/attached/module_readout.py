"""Infers the task of a model that returns a bare tensor, from its shape and its last layer."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from headgauge import tasks
from headgauge.batch import Inputs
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
from headgauge.models.attached.sentences import prompt_notes
from headgauge.models.hooking.projection import all_linears
from headgauge.models.hooking.tracing import recording_flow
from headgauge.tolerances import relative_error, step_tolerance

_WORDS_FOR_EMBEDDING_LAYERS = ("proj", "pool", "emb")


@dataclass(frozen=True)
class _LastLinear:
    """Holds what the last linear layer to run shows about a model's task."""

    gives_output: bool = False  # The model returns its result, at most as log-probabilities.
    sets_width: bool = False  # The output has its width, which is not that of the hidden states.
    is_named_for_embedding: bool = False

    @property
    def gives_logits(self) -> bool:
        return self.gives_output and not self.is_named_for_embedding


def module_readout(
    model: Any, call: ModelCall, inputs: Inputs, output: Tensor, vocab_size: int | None
) -> Readout:
    """Returns the first readout that fits `output`, which `call` has made of `inputs`."""
    if has_towers(model):
        return Readout(call, tasks.EMBED, "it embeds texts and pictures for comparison")
    if is_sentence_transformer(model):
        return _sentence_transformer(model, call)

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
        if width == vocab_size or (last.sets_width and leak == 0):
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


def _sentence_transformer(model: Any, call: ModelCall) -> Readout:
    width = model.truncate_dim  # None keeps the whole embedding.
    return Readout(
        lambda x: call(x)[:, :width],
        tasks.EMBED,
        "it is a sentence-transformers model, which pools by its own modules",
        notes=prompt_notes(model.prompts, model.default_prompt_name),
        max_length=model.max_seq_length,
        tokenizer=model.tokenizer,
    )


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
    hidden_widths = {linears[module].n_in for module in flows}
    has_new_width = last.n_out not in hidden_widths or (gives_output and last.n_out != last.n_in)
    name = next(name for name, module in model.named_modules() if module is last.module)
    return _LastLinear(
        gives_output=gives_output,
        sets_width=has_new_width and last.n_out == output.shape[-1],
        is_named_for_embedding=any(word in name.lower() for word in _WORDS_FOR_EMBEDDING_LAYERS),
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
