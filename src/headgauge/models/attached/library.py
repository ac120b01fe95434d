"""Recognises and calls the models of the transformers and sentence-transformers libraries."""

import inspect
import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.errors import HeadgaugeError

# A model's first parameters belong to the layers that take its input. Looking no further also
# keeps each call cheap where every weight is offloaded.
_N_FIRST_PARAMETERS = 8


def is_transformers(model: nn.Module) -> bool:
    return hasattr(model, "config") and hasattr(model, "main_input_name")


def is_sentence_transformer(model: nn.Module) -> bool:
    library = sys.modules.get("sentence_transformers")
    return library is not None and isinstance(model, library.SentenceTransformer)


def takes_choices(model: nn.Module) -> bool:
    """Returns whether the model chooses among several texts for each example."""
    return any(base.__name__.endswith("ForMultipleChoice") for base in type(model).__mro__)


def has_towers(model: nn.Module) -> bool:
    """Returns whether the model embeds texts and pictures by two separate stacks, as CLIP does."""
    return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")


def placed(model: nn.Module, inputs: Inputs) -> Inputs:
    """Returns `inputs` on the model's device, with floating-point ones in the model's dtype."""
    first_parameters = itertools.islice(model.parameters(), _N_FIRST_PARAMETERS)
    weights = [parameter for parameter in first_parameters if parameter.is_floating_point()]
    device = next((weight.device for weight in weights if not weight.is_meta), torch.device("cpu"))
    dtype = weights[0].dtype if weights else torch.float32
    return {
        key: x.to(device, dtype if x.is_floating_point() else None) for key, x in inputs.items()
    }


def transformers_call(model: Any) -> Callable[[Inputs], Any]:
    """Returns a function that runs `model` on inputs, and gives its named outputs.

    For a model with towers, the function gives one tensor of embeddings instead.
    """
    if has_towers(model):
        return partial(_embed_by_towers, model)
    options = {"return_dict": True}
    parameters = inspect.signature(model.forward).parameters
    if "use_cache" in parameters or hasattr(model.config.get_text_config(), "use_cache"):
        options["use_cache"] = False  # Every repeated call of a layer would append to a cache.
    has_choices = takes_choices(model)

    def call(inputs: Inputs) -> Any:
        if has_choices:
            inputs = _with_mask_for_choices(model, inputs)
        return model(**placed(model, inputs), **options)

    return call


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
