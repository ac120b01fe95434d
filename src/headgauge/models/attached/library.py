"""Recognises and calls the models of the transformers and sentence-transformers libraries."""

import inspect
import itertools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.errors import HeadgaugeError
from headgauge.models.hooking.patching import swapped

# A model's first parameters belong to the layers that take its input. Looking no further also
# keeps each call cheap where every weight is offloaded.
_N_FIRST_PARAMETERS = 8
_NO_TOKEN = -1


def is_transformers(model: nn.Module) -> bool:
    return hasattr(model, "config") and hasattr(model, "main_input_name")


def is_sentence_transformer(model: nn.Module) -> bool:
    library = sys.modules.get("sentence_transformers")
    return library is not None and isinstance(model, library.SentenceTransformer)


def network_in(model: Any) -> Any:
    """Returns the transformers model that `model` is, or that it is saved by, or else None."""
    network = model.transformers_model if is_sentence_transformer(model) else model
    return network if is_transformers(network) else None


def takes_choices(model: nn.Module) -> bool:
    """Returns whether the model chooses among several texts for each example."""
    return _has_head(model, "ForMultipleChoice")


def _has_head(model: nn.Module, suffix: str) -> bool:
    return any(base.__name__.endswith(suffix) for base in type(model).__mro__)


def has_towers(model: nn.Module) -> bool:
    """Returns whether the model embeds texts and pictures by two separate stacks, as CLIP does."""
    return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Returns the device on which the model takes its input, and its floating-point dtype."""
    first_parameters = itertools.islice(model.parameters(), _N_FIRST_PARAMETERS)
    weights = [parameter for parameter in first_parameters if parameter.is_floating_point()]
    device = next((weight.device for weight in weights if not weight.is_meta), torch.device("cpu"))
    return device, weights[0].dtype if weights else torch.float32


def placed(model: nn.Module, inputs: Inputs) -> Inputs:
    """Returns `inputs` on the model's device, with floating-point ones in the model's dtype."""
    device, dtype = placement(model)
    return {
        key: x.to(device, dtype if x.is_floating_point() else None) for key, x in inputs.items()
    }


def cache_switch(model: Any) -> dict[str, Any]:
    """Returns the keyword that turns off a cache, to which every repeated call would append."""
    parameters = inspect.signature(model.forward).parameters
    has_cache = "use_cache" in parameters or hasattr(model.config.get_text_config(), "use_cache")
    return {"use_cache": False} if has_cache else {}


def transformers_call(model: Any) -> Callable[[Inputs], Any]:
    """Returns a function that runs `model` on inputs, and gives its named outputs.

    For a model with towers, the function gives one tensor of embeddings instead.
    """
    if has_towers(model):
        return partial(_embed_by_towers, model)
    options = {"return_dict": True} | cache_switch(model)
    has_choices = takes_choices(model)
    is_classifier = _has_head(model, "ForSequenceClassification")

    def call(inputs: Inputs) -> Any:
        if has_choices:
            inputs = _with_mask_for_choices(model, inputs)
        inputs = placed(model, inputs)
        with _told_of_padding(model, inputs) if is_classifier else nullcontext():
            return model(**inputs, **options)

    return call


def _told_of_padding(model: Any, inputs: Inputs) -> AbstractContextManager[None]:
    """Lets a classifier whose config names no padding token take several rows at once.

    A decoder reads its classes at the last token that differs from `pad_token_id`. Any token may be
    a real one, so it is given, for each position, an id that equals the input only at padding.
    """
    config = model.config.get_text_config()
    if getattr(config, "pad_token_id", 0) is not None or "input_ids" not in inputs:
        return nullcontext()
    mask = inputs.get("attention_mask")
    pad_ids = _NO_TOKEN if mask is None else inputs["input_ids"].masked_fill(mask != 0, _NO_TOKEN)
    return swapped(vars(config), "pad_token_id", pad_ids)


def _embed_by_towers(model: Any, inputs: Inputs) -> Tensor:
    """Returns the unit embeddings of the text and the picture, if given, side by side."""
    text_inputs = placed(model, inputs)
    pixel_values = text_inputs.pop("pixel_values", None)
    outputs = []
    if text_inputs:
        outputs.append(model.get_text_features(**text_inputs))
    if pixel_values is not None:
        outputs.append(model.get_image_features(pixel_values=pixel_values))
    return torch.cat([nn.functional.normalize(output.pooler_output) for output in outputs], dim=-1)


def _with_mask_for_choices(model: Any, inputs: Inputs) -> Inputs:
    """Adds a mask where there is none, since even a single example's choices are padded."""
    if inputs["input_ids"].ndim != 3:  # The model would take the tokens for choices.
        raise HeadgaugeError(
            f"{type(model).__name__} chooses among several texts; in Python, pass batches "
            "whose input_ids have the shape [batch, choice, seq]."
        )
    if model.config.pad_token_id is None:
        return inputs
    is_real = inputs["input_ids"] != model.config.pad_token_id
    return {"attention_mask": is_real.long()} | inputs
