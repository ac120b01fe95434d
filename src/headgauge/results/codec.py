"""Converts result dataclasses to standard JSON and back, guided by their type annotations."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

# As the metadata of a field, this stores None as `null`. Without it, such a field is left out.
STORE_NONE = {"null": True}


def _json_key(field: dataclasses.Field[Any]) -> str:
    return str(field.metadata.get("key", field.name))


def encode(value: Any) -> Any:
    """Returns `value` as plain lists, dicts and numbers, with None for what is not finite."""
    if dataclasses.is_dataclass(value):
        encoded = {}
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            if item is not None or field.metadata == STORE_NONE:
                encoded[_json_key(field)] = encode(item)
        return encoded
    if isinstance(value, np.ndarray | np.generic):
        return encode(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def decode(kind: Any, value: Any) -> Any:
    """Rebuilds a value of the type `kind` from what `encode` returned.

    Unknown keys are ignored, and fields whose key is absent take their default.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # Every union here is `X | None`.
        return None if value is None else decode(arguments[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        field_types = typing.get_type_hints(kind)
        field_values = {
            field.name: decode(field_types[field.name], value[_json_key(field)])
            for field in dataclasses.fields(kind)
            if _json_key(field) in value
        }
        return kind(**field_values)
    if origin is tuple:
        return tuple(decode(arguments[0], item) for item in value)
    if origin is dict:
        return {key: decode(arguments[1], item) for key, item in value.items()}
    if kind is np.ndarray:
        return np.array(value, dtype=float)
    if kind is float:
        return math.nan if value is None else float(value)
    return value


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FrozenResult:
    """Serves as the base of all results, and replaces their arrays by read-only copies."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _frozen(getattr(self, field.name)))


def _frozen(value: Any) -> Any:
    """Returns `value` with each array in it, at any depth, replaced by a read-only copy."""
    if isinstance(value, np.ndarray):
        value = value.astype(float)
        value.flags.writeable = False
    elif type(value) is tuple:
        value = tuple(_frozen(item) for item in value)
    elif type(value) is dict:
        value = {key: _frozen(item) for key, item in value.items()}
    return value
