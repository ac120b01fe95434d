"""Which job a model's output does, and how to read it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from headgauge import tasks
from headgauge.batch import Inputs
from headgauge.models.attached.library import has_towers, is_sentence_transformer, transformers_call
from headgauge.models.attached.sentences import (
    SentenceRecipe,
    mean_pooled,
    prompt_notes,
    read_recipe,
)
from headgauge.models.hooking.projection import Projection
from headgauge.models.hooking.tracing import record_flow
from headgauge.tasks import Task
from headgauge.tolerances import relative_error

Run = Callable[[Inputs], Tensor]
_NAMES_OF_EMBEDDERS = ("proj", "pool", "emb")
_KEYS_OF_CROSS_ENCODERS = ("sbert_ce_default_activation_function", "sentence_transformers")


@dataclass(frozen=True)
class Readout:
    run: Run
    task: Task
    reason: str  # A clause.
    notes: tuple[str, ...] = ()
    may_be_logit: bool = False
    max_length: int | None = None  # Where the model's files set one below its config's.
    tokenizer: Any = None  # Where the model holds its own.


def tolerance(output: Tensor) -> float:
    return max(1e-5, 4 * torch.finfo(output.dtype).eps)


def module_readout(
    model: Any, call: Run, inputs: Inputs, output: Tensor, vocab_size: int | None
) -> Readout:
    """For a model whose only account of itself is its output, and the layer that makes it."""
    width = output.shape[-1]
    if has_towers(model):
        return Readout(call, tasks.EMBED, "it embeds texts and pictures for comparison")
    if is_sentence_transformer(model):
        reason = "it is a sentence-transformers model, which pools by its own modules"
        notes = prompt_notes(model.prompts, model.default_prompt_name)
        limit, tokenizer = model.max_seq_length, model.tokenizer
        kept = slice(model.truncate_dim)
        found = Readout(lambda x: call(x)[:, kept], tasks.EMBED, reason, notes)
        return replace(found, max_length=limit, tokenizer=tokenizer)
    head = _Head.of(model, call, inputs)
    if output.ndim == 1 or output.shape[1:] == (1,):
        reason = "it gives one number for each example"
        return Readout(lambda x: call(x).reshape(-1, 1), tasks.REGRESS, reason, (), head.is_output)
    if output.ndim == 3 and "input_ids" in inputs:
        leak = _leak(call, inputs)
        if width == vocab_size or (head.narrows and not leak):
            return _language_model(model, call, leak, suspect=True)
        by_token = output.shape[:2] == inputs["input_ids"].shape
        if by_token and head.is_output and not head.embeds:
            return _tagger(call, width)
    has_classes = head.narrows or (head.is_output and not head.embeds)
    if output.ndim == 2 and has_classes and getattr(model, "num_classes", None) != 0:
        return _classifier(call, width)
    if output.ndim > 3 or (output.ndim == 3 and head.narrows):
        return _unknown(model, lambda x: call(x).flatten(1), "its output")
    pooled = ", averaged over positions" * (output.ndim == 3)
    reason = f"no task head was found on its output of {width} numbers{pooled}"
    return Readout(lambda x: _pooled(call(x), x), tasks.EMBED, reason)


@dataclass(frozen=True)
class _Head:
    """What the last linear layer of a model shows."""

    is_output: bool = False  # What it gives is returned, at most normalised to log-probabilities.
    narrows: bool = False  # It takes the output to a width of its own.
    embeds: bool = False  # It is named as the projection of an embedding is.

    @staticmethod
    def of(model: nn.Module, call: Run, inputs: Inputs) -> "_Head":
        names = {module: name for name, module in model.named_modules() if Projection.of(module)}
        outputs: list[Tensor] = []
        flows = record_flow(names, lambda: outputs.append(call(inputs)))
        if not flows:
            return _Head()
        module, output = next(reversed(flows)), outputs[0]
        last, given = Projection.of(module), flows[module][-1].output
        assert last is not None
        is_output = given is not None and _same_logits(given, output)
        # An MLP's last layer changes the width too, but only back to that of the stream.
        read = {projection.n_in for m in flows if (projection := Projection.of(m))}
        own_width = last.n_out not in read or (is_output and last.n_out != last.n_in)
        return _Head(
            is_output=is_output,
            narrows=own_width and last.n_out == output.shape[-1],
            embeds=any(word in names[module].lower() for word in _NAMES_OF_EMBEDDERS),
        )


def _same_logits(given: Tensor, output: Tensor) -> bool:
    if given.numel() != output.numel():
        return False
    turned = [given.transpose(0, 1)] if given.ndim == 3 else []
    forms = [form.reshape(output.shape) for form in (given, *turned)]
    forms += [form.log_softmax(-1) for form in forms]
    return any(relative_error(form, output) <= tolerance(output) for form in forms)


def library_readout(model: Any, inputs: Inputs, output: Any) -> Readout:
    """For a model of the transformers library, whose outputs have names."""
    call = transformers_call(model)
    names = _head_outputs(model, output, len(next(iter(inputs.values()))))
    untrained = bool(names) and _head_is_untrained(model)
    # A head that the folder does not name was put on later, and is what its user means.
    as_stored = not names or untrained or type(model).__name__ in (model.config.architectures or ())
    recipe = None
    notes: tuple[str, ...] = ()
    if as_stored and "input_ids" in inputs:
        recipe, notes = read_recipe(model.config, required=not names)
    if recipe:
        found = _sentences(model.base_model, recipe)
    elif names and not untrained:
        return _task_head(model, call, inputs, output, names)
    else:
        found = _embedding(model if "last_hidden_state" in output else model.base_model, inputs)
    if untrained:
        notes += (
            f"The task head of {type(model).__name__} looks randomly initialised, so the "
            "embedding under it is scored.",
        )
    return replace(found, notes=notes)


def _head_outputs(model: Any, output: Any, n_rows: int) -> list[str]:
    """The names of what a task head returned."""
    names = [
        name
        for name, value in output.items()
        if isinstance(value, Tensor) and value.is_floating_point() and value.shape[:1] == (n_rows,)
        if not name.endswith(("hidden_state", "hidden_states", "pooler_output", "loss"))
    ]
    if "last_hidden_state" in output and model.base_model is model:  # It shows its inner values.
        return [name for name in names if name.endswith(("logits", "_embeds"))]
    return names


def _task_head(
    model: Any, call: Callable[[Inputs], Any], inputs: Inputs, output: Any, names: list[str]
) -> Readout:
    def logits(x: Inputs) -> Tensor:
        return call(x)["logits"]

    def ends(x: Inputs) -> Tensor:
        found = call(x)
        return torch.stack([found.start_logits, found.end_logits], dim=-1)

    def everything(x: Inputs) -> Tensor:
        found = call(x)
        return torch.cat([found[name].reshape(len(found[name]), -1) for name in names], dim=1)

    ids = inputs.get("input_ids")
    tokens = None if ids is None else ids.shape
    if names == ["start_logits", "end_logits"] and output.start_logits.shape == tokens:
        return Readout(ends, tasks.SPAN, "it gives a start and an end logit at each token")
    if len(names) == 1 and names[0].endswith("_embeds") and output[names[0]].ndim == 2:
        return Readout(lambda x: call(x)[names[0]], tasks.EMBED, f"it returns {names[0]}")
    shape: tuple[int, ...] = output["logits"].shape if "logits" in names else ()
    if len(shape) == 3 and (model.get_output_embeddings() is not None or model.can_generate()):
        if model.config.is_encoder_decoder:
            return Readout(logits, tasks.SEQ2SEQ, "its decoder predicts tokens from its encoder")
        if ids is not None:
            return _language_model(model, logits, _leak(logits, inputs), model.can_generate())
    if len(shape) == 3 and shape[:2] == tokens:
        return _tagger(logits, shape[2])
    if len(shape) == 2 and not _follows_input(logits, inputs, shape):
        return _logits_of_example(model.config, logits, shape[1])
    return _unknown(model, everything, " and ".join(names))


def _follows_input(logits: Run, inputs: Inputs, shape: tuple[int, ...]) -> bool:
    """Whether there is a logit for each token or choice, where classes would be fixed."""
    ids = inputs.get("input_ids")
    if ids is None or ids.shape[:2] != shape:
        return False
    fewer = {k: x[:, 1:] if x.shape[:2] == shape else x for k, x in inputs.items()}
    return ids.ndim == 3 or logits(fewer).shape != shape


def _logits_of_example(config: Any, logits: Run, count: int) -> Readout:
    problem = config.problem_type
    if problem == "regression":
        return Readout(logits, tasks.REGRESS, "its config names the problem regression")
    if problem == "multi_label_classification":
        return Readout(logits, tasks.BINARY, f"its config names {count} labels, each a yes or a no")
    if count > 1:
        return _classifier(logits, count)
    if any(hasattr(config, key) for key in _KEYS_OF_CROSS_ENCODERS):
        return Readout(logits, tasks.BINARY, "it is a cross-encoder with one logit")
    reason = "it gives one number for each example, and its config names no problem"
    return Readout(logits, tasks.REGRESS, reason, may_be_logit=True)


def _classifier(run: Run, count: int) -> Readout:
    return Readout(run, tasks.CLASSIFY, f"it gives a logit for each of {count} classes")


def _tagger(run: Run, count: int) -> Readout:
    return Readout(run, tasks.TAG, f"it gives a logit for each of {count} classes at each token")


def _language_model(model: Any, run: Run, leak: float, suspect: bool) -> Readout:
    """`suspect` if nothing but its behaviour says that the model should see ahead."""
    gives = "it gives a logit for each token of its vocabulary, and later tokens"
    if not leak:
        return Readout(run, tasks.CAUSAL, f"{gives} leave earlier outputs alone")
    note = (
        f"In {type(model).__name__}, later tokens change earlier outputs (by {leak:.1g} of their "
        "size), so it is scored as a masked language model, and not on the next token. If it is "
        "meant to be causal, its attention mask is missing or leaks, as a finite one can."
    )
    return Readout(run, tasks.MASKED, f"{gives} change earlier outputs", (note,) * suspect)


def _unknown(model: Any, run: Run, what: str) -> Readout:
    note = (
        f"No loss is known for the task head of {type(model).__name__}, so the default metric is "
        f"the change in {what} from the intact model's, and uses no labels. In Python, a function "
        "passed as the metric can score the task itself."
    )
    return Readout(
        run, tasks.OTHER, f"its task head is of no known kind, and gives {what}", (note,)
    )


def _sentences(base: Any, recipe: SentenceRecipe) -> Readout:
    call = transformers_call(base)
    return Readout(
        lambda x: recipe(call(x).last_hidden_state, x.get("attention_mask")),
        tasks.EMBED,
        f"its sentence-transformers files say to {recipe.description}",
        max_length=recipe.max_length,
    )


def _embedding(base: Any, inputs: Inputs) -> Readout:
    call, reason = transformers_call(base), "it has no trained task head, so {} is its embedding"
    # A pooler with weights of its own is often untrained.
    if "pooler_output" in call(inputs) and getattr(base, "pooler", None) is None:
        run, what = lambda x: call(x).pooler_output.flatten(1), "its pooled output"
    elif any(name.endswith("cls_token") for name, _ in base.named_parameters()):
        run, what = lambda x: call(x).last_hidden_state[:, 0], "the state of its class token"
    else:
        run, what = lambda x: _pooled(call(x).last_hidden_state, x), "the mean of its last states"
    return Readout(run, tasks.EMBED, reason.format(what))


def _head_is_untrained(model: Any) -> bool:
    """A head that the checkpoint's class did not have, and whose biases were never stepped."""
    stored = model.config.architectures
    if not stored or type(model).__name__ in stored:
        return False
    in_base = {id(p) for p in model.base_model.parameters()}
    own = [p for p in model.parameters() if id(p) not in in_base]
    biases = [p for p in own if p.ndim == 1]
    if biases:
        return not biases[-1].any()
    # Without a bias, only the spread of the initialisation gives a fresh head away.
    spread = getattr(model.config, "initializer_range", 0.02)
    return any(abs(float(p.float().std()) / spread - 1) < 3 / (2 * p.numel()) ** 0.5 for p in own)


def _pooled(hidden: Tensor, inputs: Inputs) -> Tensor:
    if hidden.ndim != 3:
        return hidden.flatten(1)
    key = "decoder_attention_mask" if "decoder_input_ids" in inputs else "attention_mask"
    return mean_pooled(hidden, inputs.get(key))


def _leak(run: Run, inputs: Inputs) -> float:
    """How far later tokens move earlier outputs. Zero if no more than rounding does."""
    ids = inputs["input_ids"].clone()
    half = ids.shape[1] // 2
    ids[:, half:] = (ids[:, half:] - 1).abs()
    before, after = run(inputs), run(inputs | {"input_ids": ids})
    error = relative_error(after[:, :half], before[:, :half])
    return 0.0 if error <= tolerance(before) else error
