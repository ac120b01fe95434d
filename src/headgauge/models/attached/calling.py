"""How to call a model, and what it takes."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs, InputSpec, Modality, input_key
from headgauge.data.tokens import DEFAULT_WINDOW
from headgauge.errors import HeadgaugeError, cause
from headgauge.models.attached.context import shown_limit, stated_limit
from headgauge.models.attached.conventions import find_convention
from headgauge.models.attached.library import (
    has_towers,
    is_transformers,
    takes_choices,
    transformers_call,
)
from headgauge.models.attached.readout import Run, library_readout, module_readout, tolerance
from headgauge.models.hooking.projection import Projection
from headgauge.spelling import option
from headgauge.tasks import Targets
from headgauge.tolerances import relative_error

_EXAMPLE_LENGTH, _SHORT_LENGTH = 12, 4
_MODALITY_OF: dict[str, Modality] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_features": "audio",
    "input_values": "audio",
    "features": "features",
}


@dataclass(frozen=True)
class Interface:
    run: Run  # Returns logits, predictions or an embedding.
    example: Inputs  # Seeded random input that reaches every attention site.
    spec: InputSpec
    notes: tuple[str, ...] = ()


def interface(model: Any, example: Tensor | Mapping[str, Tensor] | None = None) -> Interface:
    """Find out by calling. The model must be in `evaluating` mode."""
    if isinstance(example, Tensor):
        example = {input_key(example): example}
    call, inputs, output = _first_that_runs(model, example)
    vocab_size, config = _vocab_size(model), getattr(model, "config", None)
    if isinstance(output, Mapping):
        found = library_readout(model, inputs, output)
    else:
        found = module_readout(model, call, inputs, output, vocab_size)
    run, notes = found.run, found.notes
    if getattr(call, "takes_seq_first", False):
        notes += (
            f"{type(model).__name__} takes (seq, batch), so its input is transposed for it; the "
            "data still has a row for each example.",
        )
    limit = min(filter(None, (stated_limit(model), found.max_length)), default=None)
    if limit is None and not is_transformers(model):
        limit = shown_limit(model, run, inputs, DEFAULT_WINDOW)
    spec = InputSpec(
        task=found.task,
        task_reason=found.reason,
        may_be_logit=found.may_be_logit,
        modalities=tuple(_MODALITY_OF[k] for k in inputs if k in _MODALITY_OF) or ("features",),
        vocab_size=vocab_size,
        max_length=limit,
        n_classes=run(inputs).shape[-1] if found.task.takes_labels else None,
        class_names=_class_names(config),
        pad_id=_token_id(config, "pad_token_id", vocab_size) or 0,
        decoder_start_id=_token_id(config, "decoder_start_token_id", vocab_size),
        takes_segments=getattr(config, "type_vocab_size", 0) > 1,
        tokenizer=found.tokenizer,
    )
    spec = replace(spec, takes_padding=_ignores_padding(run, inputs, spec))
    return Interface(run, inputs, spec, notes)


def _first_that_runs(model: Any, example: Mapping[str, Tensor] | None) -> tuple[Run, Inputs, Any]:
    failures = []
    for inputs in [dict(example)] if example is not None else _made_up_inputs(model):
        try:
            call = (
                transformers_call(model)
                if is_transformers(model)
                else find_convention(model, inputs)
            )
            return call, inputs, call(inputs)
        except Exception as error:  # A model's own code can raise anything.
            failures.append(error)
    first = next(iter(failures), None)
    raise HeadgaugeError(
        f"{type(model).__name__} could not be run on an example input "
        f"({cause(first) if first else 'none could be made up'}); pass one that it accepts as "
        f"{option('example')} (a .npy file will do)."
    ) from first


def _made_up_inputs(model: Any) -> Iterator[Inputs]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def tokens(n_rows: int) -> Tensor:
        size = _vocab_size(model) or 1
        length = min(_EXAMPLE_LENGTH, stated_limit(model) or _EXAMPLE_LENGTH)
        # Special tokens gather at both ends of a vocabulary.
        return torch.randint(size // 8, size // 2 + 1, (n_rows, length), generator=generator)

    def images(sizes: Any, n_rows: int) -> Iterator[Tensor]:
        convolutions = (m for m in model.modules() if isinstance(m, nn.Conv2d))
        channels = next((m.in_channels for m in convolutions), 3)
        for size in filter(None, sizes):
            yield noise(n_rows, channels, *((size, size) if isinstance(size, int) else size))

    if not is_transformers(model):
        if _vocab_size(model):
            yield {"input_ids": tokens(2)}
        if first := next(filter(None, map(Projection.of, model.modules())), None):
            yield {"features": noise(2, _EXAMPLE_LENGTH, first.n_in)}
        declared = getattr(getattr(model, "patch_embed", None), "img_size", None)
        yield from ({"pixel_values": x} for x in images((declared, 224, 32, 28, 64), 2))
        if _vocab_size(model):
            yield {"input_ids": tokens(2)[:, :_SHORT_LENGTH]}
        return
    config, name = model.config, model.main_input_name
    decodes = config.is_encoder_decoder and not _feeds_own_decoder(model)
    decoder = {"decoder_input_ids": tokens(1)[:, :-3]} if decodes else {}
    if has_towers(model) or name == "pixel_values":
        size = getattr(getattr(config, "vision_config", config), "image_size", 224)
        text = {"input_ids": tokens(1)} if has_towers(model) else decoder
        smaller = 224 if isinstance(size, int) and size > 224 else None
        yield from (text | {"pixel_values": x} for x in images((smaller, size), 1))
    elif name == "input_features":
        yield {name: noise(1, config.num_mel_bins, 2 * config.max_source_positions)} | decoder
    elif name == "input_values":
        yield {name: noise(1, 4000)} | decoder
    elif takes_choices(model):
        yield {"input_ids": tokens(3)[None]}
    elif config.is_encoder_decoder and not decodes:  # Its classifier reads the closing token.
        end = _token_id(config, "eos_token_id", _vocab_size(model)) or 0
        yield {"input_ids": nn.functional.pad(tokens(1)[:, 1:], (0, 1), value=end)}
    else:
        yield {"input_ids": tokens(1)} | decoder


def _feeds_own_decoder(model: Any) -> bool:
    """As an encoder-decoder under a classifier, a span head or a detector does."""
    parameters = inspect.signature(model.forward).parameters
    if model.can_generate():
        return False
    return "decoder_input_ids" not in parameters or bool(
        {"labels", "start_positions"} & {*parameters}
    )


def _ignores_padding(run: Run, inputs: Inputs, spec: InputSpec) -> bool:
    """Whether a row padded on the right gives what it gives alone."""
    key = next(iter(inputs))
    if (
        spec.task.targets is Targets.UNKNOWN
    ):  # Which part of its output belongs to padding is not known.
        return False
    if key not in ("input_ids", "features"):
        return True
    short = inputs[key].shape[1] // 2
    padded = inputs[key].clone()
    padded[:, short:] = spec.pad_id
    real = (torch.arange(padded.shape[1]) < short).long().expand(len(padded), -1)
    try:
        alone = run(inputs | {key: inputs[key][:, :short]})
        output = run(inputs | {key: padded, "attention_mask": real})
    except Exception:
        return False
    return relative_error(output[:, : alone.shape[1]], alone) <= 10 * tolerance(alone)


def _vocab_size(model: Any) -> int | None:
    if is_transformers(model):
        return getattr(model.config.get_text_config(), "vocab_size", None)
    return next((m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)), None)


def _class_names(config: Any) -> tuple[str, ...] | None:
    table = getattr(config, "id2label", None) or {}
    names = tuple(str(table[number]) for number in sorted(table))
    return None if all(name.startswith("LABEL_") for name in names) else names


def _token_id(config: Any, name: str, vocab_size: int | None) -> int | None:
    value = getattr(config, name, None)
    return value if isinstance(value, int) and 0 <= value < (vocab_size or 0) else None
