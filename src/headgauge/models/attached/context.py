"""Finds how many tokens a model takes: from what it states, or else by running it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.errors import HeadgaugeError, raise_if_out_of_memory
from headgauge.models.attached.library import is_transformers

_NAMES_OF_LIMIT = ("max_target_positions", "max_position_embeddings", "block_size", "max_seq_len")
_OTHER_NAMES_OF_CONFIG = ("params", "args", "cfg")
_INPUTS_BY_TOKEN = ("input_ids", "token_type_ids", "attention_mask")


def stated_limit(model: Any) -> int | None:
    """Returns the most tokens that the model's settings or its table of positions allow."""
    tables = [
        module
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding) and path.rpartition(".")[2].startswith("pos")
    ]
    for table in tables:
        if table.padding_idx is not None:
            # Positions are counted from after the padding's, so the settings state too many.
            return table.num_embeddings - table.padding_idx - 1
    limit = stated_size(model, _NAMES_OF_LIMIT)
    if limit is None and tables:
        return tables[0].num_embeddings
    return limit


def stated_size(model: Any, names: Sequence[str]) -> int | None:
    """Returns the first of the named sizes that the model or its config holds."""
    config = getattr(model, "config", None)
    if is_transformers(model):
        config = model.config.get_text_config()
    other_configs = [getattr(model, name, None) for name in _OTHER_NAMES_OF_CONFIG]
    for settings in (config, model, *other_configs):
        for name in names:
            size = getattr(settings, name, None)
            if isinstance(size, int) and size > 1:
                return size
    return None


def failure(model: nn.Module, run: Callable[[Inputs], Any], inputs: Inputs) -> Exception | None:
    """Returns the error that the model's own code raises on `inputs`, or None if it runs."""
    with ExitStack() as stack:
        for module in model.modules():
            if type(module) is nn.Embedding:
                stack.enter_context(module.register_forward_pre_hook(_check_lookup))
        try:
            run(inputs)
        except HeadgaugeError:
            raise
        except Exception as error:  # A model's own code can raise anything.
            raise_if_out_of_memory(error)
            return error
    return None


def _check_lookup(table: nn.Embedding, args: tuple[Tensor, ...]) -> None:
    """Raises before a lookup past the end of `table`, which would leave a GPU unusable."""
    if not args or args[0].numel() == 0:
        return
    last_row = int(args[0].max())
    if last_row >= table.num_embeddings:
        raise IndexError(f"it looks up row {last_row} of a table of {table.num_embeddings}")


def shown_limit(
    model: nn.Module, run: Callable[[Inputs], Any], example: Inputs, most: int
) -> int | None:
    """Returns the most tokens that the model runs on, or None if it shows no limit below `most`.

    It bisects between the length of `example`, on which the model is known to run, and `most`.
    """
    if "input_ids" not in example or example["input_ids"].ndim != 2:
        return None
    example_length = example["input_ids"].shape[1]

    def runs_on(length: int) -> bool:
        positions = torch.arange(length) % example_length
        repeated = {
            key: tensor[:1, positions] if key in _INPUTS_BY_TOKEN else tensor[:1]
            for key, tensor in example.items()
        }
        return failure(model, run, repeated) is None

    if most <= example_length or runs_on(most):
        return None
    longest_running = example_length
    shortest_failing = most
    while shortest_failing - longest_running > 1:
        middle = (longest_running + shortest_failing) // 2
        if runs_on(middle):
            longest_running = middle
        else:
            shortest_failing = middle
    if runs_on(2 * longest_running):  # It has no limit, but needs a multiple of some length.
        return None
    return longest_running
