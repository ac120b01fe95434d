"""Takes ready batches apart into a dict of tensors for each example."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headgauge.batch import MAIN, InputSpec, input_key
from headgauge.errors import HeadgaugeError, first_line

MASK_PREFIX = "mask:"  # Put before a mask's name, so that masks can share one dict with inputs.
# Keys that tokenizers and data sets add, and that no model takes.
_BOOKKEEPING = {
    "id",
    "idx",
    "index",
    "length",
    "word_ids",
    "special_tokens_mask",
    "offset_mapping",
    "overflow_to_sample_mapping",
}


def unused_keys(batch: Mapping[str, Any]) -> list[str]:
    """Returns the keys of a batch that hold text or bookkeeping."""
    return [
        key
        for key, value in batch.items()
        if key in _BOOKKEEPING or isinstance(first_scalar(value), str)
    ]


def first_scalar(value: Any) -> Any:
    """Returns the first item of a list, however deeply that is nested."""
    while isinstance(value, list | tuple | np.ndarray) and np.iterable(value) and len(value):
        value = value[0]
    return value


def split_batch(batch: Any, spec: InputSpec) -> Iterator[dict[str, Tensor]]:
    """Yields each example of a tensor, an `(inputs, targets)` pair or a dict.

    A dict's lists may be of unequal lengths, as a tokenizer gives them without padding.
    """
    named = with_standard_keys(batch) if isinstance(batch, Mapping) else _named_tensors(batch, spec)
    columns = {
        key: value if isinstance(value, list | tuple) else to_tensor(value)
        for key, value in named.items()
    }
    ids: Any = columns.get("input_ids")
    is_one_example = _length(ids) and _length(ids[0]) is None
    if is_one_example:
        columns = {key: [value] for key, value in columns.items()}
    lengths = {_length(column) for column in columns.values()}
    if len(lengths) != 1 or None in lengths:
        raise HeadgaugeError("The tensors of a batch must all have a row for each example.")
    for values in zip(*columns.values(), strict=True):
        yield {key: to_tensor(value) for key, value in zip(columns, values, strict=True)}


def with_standard_keys(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Renames `label` to `labels`, and gives each mask a key that starts with `MASK_PREFIX`."""
    masks = inputs.get("masks") or {}
    if not masks and "mask" in inputs:
        masks = {MAIN: inputs["mask"]}
    renamed = {f"{MASK_PREFIX}{name}": mask for name, mask in masks.items()}
    renamed |= {key: value for key, value in inputs.items() if key not in ("mask", "masks")}
    if "label" in renamed:
        label = renamed.pop("label")
        renamed.setdefault("labels", label)
    return renamed


def to_tensor(value: Any) -> Tensor:
    """Returns a number, a list, an array or a tensor as a tensor on the CPU."""
    try:
        if not isinstance(value, np.ndarray):
            return torch.as_tensor(value).detach().cpu()
        # A read-only array, as pandas and Arrow hand out, must be copied.
        return torch.as_tensor(np.array(value.tolist() if value.dtype == object else value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise HeadgaugeError(
            f"The data holds a {type(value).__name__} where a tensor is needed "
            f"({first_line(error)})."
        ) from error


def check_token_ids(tensor: Tensor) -> None:
    """Refuses floats, which would be rounded down to token ids without a word."""
    if tensor.is_floating_point():
        raise HeadgaugeError(f"The data holds {tensor.dtype} for token ids, which are integers.")


def _named_tensors(batch: Any, spec: InputSpec) -> dict[str, Any]:
    """Gives the keys of a dict to a bare tensor or to an `(inputs, targets)` pair."""
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2 and hasattr(batch[0], "shape")
    inputs = to_tensor(batch[0] if is_pair else batch)
    if spec.modalities == ("text",):
        check_token_ids(inputs)
    if not is_pair:
        return {input_key(inputs): inputs}
    outputs = to_tensor(batch[1])
    # A loop like nanoGPT's has shifted its targets already; transformers' labels are the inputs.
    is_shifted = spec.task.causal and not torch.equal(inputs, outputs)
    return {input_key(inputs): inputs, "targets" if is_shifted else "labels": outputs}


def _length(value: Any) -> int | None:
    """Returns the length of a list or a tensor, and None for a scalar."""
    has_length = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if has_length else None
