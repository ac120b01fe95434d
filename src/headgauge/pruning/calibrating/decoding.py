"""A causal model's logits for the next token, step by step, with its cache where that works."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headgauge.models.attached.context import failure
from headgauge.models.attached.library import is_transformers, placed
from headgauge.models.attached.model import Attached
from headgauge.tolerances import pass_tolerance, relative_error

# From all tokens so far, which are one more at each call.
Step = Callable[[Int[Tensor, "batch seq"]], Float[Tensor, "batch vocabulary"]]
_PROVED_TOKENS = 5


def plain_steps(model: Attached) -> Step:
    return lambda ids: model.run({"input_ids": ids})[:, -1]


def cached_steps(model: Attached, length: int) -> Step:
    """For a model of the transformers library, and at most `length` tokens."""
    cache: Any = None
    # The library has renamed it, and a model's own code may keep to the older name.
    is_new = "cache" in inspect.signature(model.module.forward).parameters
    name = "cache" if is_new else "past_key_values"

    def step(ids: Tensor) -> Tensor:
        nonlocal cache
        inputs = {"input_ids": ids[:, -1:], "attention_mask": torch.ones_like(ids)}
        output = model.module(
            **placed(model.module, inputs), **{name: cache}, use_cache=True, return_dict=True
        )
        cache = output["cache" if "cache" in output else name]
        if ids.shape[1] == 1:
            _make_room(cache, length)
        return output["logits"][:, -1]

    return step


def has_cache(model: Attached) -> bool:
    """Whether cached steps reproduce a plain pass. The model must be in `evaluating` mode."""
    if not is_transformers(model.module):
        return False
    ids, found = model.example["input_ids"][:1, :_PROVED_TOKENS], list[Tensor]()

    def stepwise(_: object) -> None:
        step = cached_steps(model, ids.shape[1])
        found.extend(step(ids[:, : n + 1]) for n in range(ids.shape[1]))

    if failure(model.module, stepwise, {}):
        return False
    plain = model.run({"input_ids": ids})
    return relative_error(torch.stack(found, 1), plain) <= pass_tolerance(plain.dtype)


def _make_room(cache: Any, length: int) -> None:
    """The library copies its whole cache to add a token, which takes longer than the model does."""
    from transformers.cache_utils import DynamicLayer

    class Roomy(DynamicLayer):
        rooms: list[Tensor]

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
            start = self.get_seq_length()
            end = start + keys.shape[2]
            for room, new in zip(self.rooms, (keys, values), strict=True):
                room[:, :, start:end] = new
            self.keys, self.values = (room[:, :, :end] for room in self.rooms)
            return self.keys, self.values

    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.get_seq_length() == 1:
            own: Any = layer
            own.rooms = [held.repeat(1, 1, length, 1) for held in (own.keys, own.values)]
            own.__class__ = Roomy
