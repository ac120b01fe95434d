"""Fills a model from a trainer's state dict, whose keys need not be the model's own."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from headgauge.errors import HeadgaugeError, short_list
from headgauge.models.attached.library import is_transformers
from headgauge.models.loading.checkpoint import check_fit, fill
from headgauge.models.loading.hub import quiet_transformers
from headgauge.models.loading.source import explained
from headgauge.models.loading.task_head import parameters_of
from headgauge.spelling import option

_COMPILED = "_orig_mod."  # torch.compile puts this into the keys of whatever it wraps.


def fill_from_trainer(model: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    """Loads the state that was read from `path` into the model, or refuses if it does not fit."""
    own_key = {key.replace(_COMPILED, ""): key for key in model.state_dict()}
    state = without_wrappers(state, model, path)
    if is_transformers(model) and not state.keys() <= own_key.keys():
        state = _as_loaded_by_transformers(model, state, path)
    fill(model, {own_key.get(key, key): tensor for key, tensor in state.items()}, path)


def without_wrappers(state: dict[str, Tensor], model: nn.Module, path: object) -> dict[str, Tensor]:
    """Returns the part of `state` that is meant for `model`, without the prefix of its keys.

    A wrapper, such as DDP or a Lightning module, keeps the network in an attribute, and may keep
    other tensors beside it. Only the model's names are read, so it need have no weights.
    """
    state = {key.replace(_COMPILED, ""): tensor for key, tensor in state.items()}

    def under(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}

    own_keys = {key.replace(_COMPILED, "") for key in model.state_dict()}
    n_keys = Counter(key[: i + 1] for key in state for i, char in enumerate(key) if char == ".")
    n_parameters = len(list(model.parameters()))
    prefixes = ["", *(prefix for prefix, n in n_keys.items() if 2 * n >= n_parameters)]
    exact = [prefix for prefix in prefixes if under(prefix).keys() == own_keys]
    if len(exact) == 1 and len(under(exact[0])) == len(state):
        return under(exact[0])
    n_filled = {prefix: _n_filled(model, under(prefix)) for prefix in prefixes}
    best = [prefix for prefix in prefixes if n_filled[prefix] == max(n_filled.values())]
    innermost = [p for p in best if not any(other != p and other.startswith(p) for other in best)]
    if len(innermost) > 1 and n_filled[best[0]]:
        names = [prefix.removesuffix(".") for prefix in innermost]
        raise HeadgaugeError(
            f"{path} holds the model's weights more than once (under {short_list(names)}); choose "
            f"one, as with {option('ckpt_key', names[0])}."
        )
    return under(min(best, key=len))  # transformers also finds a base model inside its task head.


def _n_filled(model: nn.Module, keys: Collection[str]) -> int:
    """Counts the model's parameters for which one of the `keys` stands."""
    by_name = model.named_parameters(remove_duplicate=False)
    filled = {parameter for name, parameter in by_name if name.replace(_COMPILED, "") in keys}
    if is_transformers(model):
        filled.update(parameters_of(model, keys).values())
    return len(filled)


def _as_loaded_by_transformers(
    model: Any, state: dict[str, Tensor], path: Path
) -> dict[str, Tensor]:
    """Returns `state` as a model of this class holds it, which is not always as it stores it."""
    with quiet_transformers(), explained(str(path)):
        loaded, report = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=state,
            dtype=model.dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that they can be named below.
        )
    own_keys = {key.replace(_COMPILED, "") for key in model.state_dict()}
    check_fit(
        path,
        missing=own_keys & set(report["missing_keys"]),
        unexpected=report["unexpected_keys"],
        mismatched=report["mismatched_keys"],
    )
    return {k: t for k, t in loaded.state_dict().items() if k not in report["missing_keys"]}
