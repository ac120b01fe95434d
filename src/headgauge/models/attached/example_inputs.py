"""Makes up seeded random inputs that a model is likely to take."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.models.attached.context import stated_limit
from headgauge.models.attached.library import has_towers, is_transformers, takes_choices
from headgauge.models.hooking.projection import all_linears

_LENGTH = 12
_SHORT_LENGTH = 4  # For a model with a very small limit that it does not state.
_USUAL_IMAGE_SIZE = 224
_SMALL_IMAGE_SIZES = (32, 28, 64)
_N_AUDIO_SAMPLES = 4000


def vocabulary_size(model: Any) -> int | None:
    """Returns the size that the config states, or else that of the first embedding table."""
    if is_transformers(model):
        return getattr(model.config.get_text_config(), "vocab_size", None)
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return next((table.num_embeddings for table in tables), None)


def token_id(model: Any, setting: str) -> int | None:
    """Returns the token that a setting of the config names, if that is in the vocabulary."""
    token = getattr(getattr(model, "config", None), setting, None)
    is_valid = isinstance(token, int) and 0 <= token < (vocabulary_size(model) or 0)
    return token if is_valid else None


def made_up_inputs(model: Any) -> Iterator[Inputs]:
    """Yields inputs to try on `model`, the most likely first."""
    draw = _RandomInputs(model)
    return _for_transformers(model, draw) if is_transformers(model) else _for_module(model, draw)


class _RandomInputs:
    """Draws tensors of the kinds that one model could take."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.generator = torch.Generator().manual_seed(0)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def tokens(self, n_rows: int) -> Tensor:
        size = vocabulary_size(self.model) or 1
        length = min(_LENGTH, stated_limit(self.model) or _LENGTH)
        # Special tokens gather at both ends of a vocabulary.
        return torch.randint(size // 8, size // 2 + 1, (n_rows, length), generator=self.generator)

    def images(self, n_rows: int, sizes: Iterable[Any]) -> Iterator[Tensor]:
        """Yields a batch for each size, which is a side, a height and a width, or None to skip."""
        convolutions = (m for m in self.model.modules() if isinstance(m, nn.Conv2d))
        n_channels = next((convolution.in_channels for convolution in convolutions), 3)
        for size in sizes:
            if size:
                sides = (size, size) if isinstance(size, int) else size
                yield self.noise(n_rows, n_channels, *sides)


def _for_module(model: Any, draw: _RandomInputs) -> Iterator[Inputs]:
    """Yields tokens, features and images, since the model does not say which it takes."""
    has_vocabulary = bool(vocabulary_size(model))
    if has_vocabulary:
        yield {"input_ids": draw.tokens(2)}
    linears = list(all_linears(model).values())
    if linears:
        yield {"features": draw.noise(2, _LENGTH, linears[0].n_in)}
    stated_size = getattr(getattr(model, "patch_embed", None), "img_size", None)
    for images in draw.images(2, (stated_size, _USUAL_IMAGE_SIZE, *_SMALL_IMAGE_SIZES)):
        yield {"pixel_values": images}
    if has_vocabulary:
        yield {"input_ids": draw.tokens(2)[:, :_SHORT_LENGTH]}


def _for_transformers(model: Any, draw: _RandomInputs) -> Iterator[Inputs]:
    config = model.config
    main_input = model.main_input_name
    decoder_inputs = {}
    if config.is_encoder_decoder and not _makes_own_decoder_input(model):
        # Its length differs from the encoder's, so that the two cannot be confused.
        decoder_inputs["decoder_input_ids"] = draw.tokens(1)[:, :-3]

    if has_towers(model) or main_input == "pixel_values":
        text_inputs = {"input_ids": draw.tokens(1)} if has_towers(model) else decoder_inputs
        for images in draw.images(1, _image_sizes(config)):
            yield text_inputs | {"pixel_values": images}
    elif main_input == "input_features":
        n_frames = 2 * config.max_source_positions  # Whisper's convolution halves them.
        yield {main_input: draw.noise(1, config.num_mel_bins, n_frames)} | decoder_inputs
    elif main_input == "input_values":
        yield {main_input: draw.noise(1, _N_AUDIO_SAMPLES)} | decoder_inputs
    elif takes_choices(model):
        yield {"input_ids": draw.tokens(3)[None]}
    elif config.is_encoder_decoder and not decoder_inputs:
        # Its classifier reads the closing token.
        closing_token = token_id(model, "eos_token_id") or 0
        yield {"input_ids": nn.functional.pad(draw.tokens(1)[:, 1:], (0, 1), value=closing_token)}
    else:
        yield {"input_ids": draw.tokens(1)} | decoder_inputs


def _image_sizes(config: Any) -> list[Any]:
    """Returns the stated size. The usual one comes before a larger one, as it runs faster."""
    stated_size = getattr(getattr(config, "vision_config", config), "image_size", _USUAL_IMAGE_SIZE)
    if isinstance(stated_size, int) and stated_size > _USUAL_IMAGE_SIZE:
        return [_USUAL_IMAGE_SIZE, stated_size]
    return [stated_size]


def _makes_own_decoder_input(model: Any) -> bool:
    """Returns whether an encoder-decoder is under a classifier, a span head or a detector."""
    if model.can_generate():
        return False
    parameters = inspect.signature(model.forward).parameters
    has_task_head = "labels" in parameters or "start_positions" in parameters
    return has_task_head or "decoder_input_ids" not in parameters
