"""Asks an encoder-decoder how its decoder starts."""

import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch

from headgauge.batch import Inputs
from headgauge.models.attached.example_inputs import token_id
from headgauge.models.attached.library import placed
from headgauge.models.hooking.patching import evaluating


def decoder_start(model: Any, inputs: Inputs) -> int | Literal["last"] | None:
    """Returns the token that the model's own loss puts before a target, as `InputSpec` has it."""
    if "decoder_input_ids" not in inputs:
        return None
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return token_id(model, "decoder_start_token_id")  # Such models shift by this themselves.
    targets = inputs["decoder_input_ids"][:1].repeat(2, 1)
    targets[1, -1] += 1
    try:
        start, other_start = model.prepare_decoder_input_ids_from_labels(targets)[:, 0].tolist()
    except (ValueError, AttributeError):  # Its config names no such token.
        return None
    return int(start) if start == other_start else "last"


def language_detector(model: Any) -> Callable[[Inputs], str] | None:
    """Returns what names the language of one recording, as the model's `generate` would do it."""
    settings = getattr(model, "generation_config", None)
    token_of_language = getattr(settings, "lang_to_id", None)
    if not hasattr(model, "detect_language") or not token_of_language:
        return None
    declared = getattr(settings, "language", None)
    language_of_token = {token: language for language, token in token_of_language.items()}
    # Data that was read for one checkpoint must not keep that in memory beside the next.
    reference = weakref.ref(model)

    def detect(inputs: Inputs) -> str:
        if isinstance(declared, str):
            return declared
        listener = reference()
        assert listener is not None
        features = torch.unsqueeze(placed(listener, inputs)["input_features"], 0)
        with evaluating(listener):
            return str(language_of_token[int(listener.detect_language(features))])

    return detect
