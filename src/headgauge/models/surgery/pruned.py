"""Reads and writes the stored form of a pruned model, in format 3 and from formats 1 and 2.

A transformers model keeps its record in `config.json`, under a `model_type` of ours, so that stock
loading fails instead of filling the cut tensors at random. Any other model keeps it in the
metadata of its safetensors file.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from headgauge.errors import HeadgaugeError, first_line
from headgauge.models.attached.library import is_transformers
from headgauge.models.attached.site import Site
from headgauge.models.layout import families
from headgauge.models.layout.locate import locate
from headgauge.models.surgery import modeling_pruned
from headgauge.models.surgery.blocks import keep_blocks
from headgauge.models.surgery.cut import Surgery, cut, serve_caches
from headgauge.models.surgery.modeling_pruned import MODEL_TYPE, has_own_code, resize
from headgauge.models.surgery.record import Record, attention_with_lost_heads, cuts_of, declared

FORMAT = 3
METADATA_KEY = "headgauge_pruned"
_MODEL_TYPE_PREFIX = "headgauge_pruned_v"
_FORMAT_1_MODEL_TYPE = "headgauge_pruned_v1"
_MODEL_TYPES = (_FORMAT_1_MODEL_TYPE, "headgauge_pruned_v2", MODEL_TYPE)


def mark(model: Any, record: Record) -> None:
    """Leaves the record on a model that was just cut, so that it can be audited and saved."""
    if not is_transformers(model):
        vars(model).update(kept_heads=record["kept_heads"], headgauge_pruned=record)
        if stacks := declared(record):
            vars(model)["headgauge_architecture"] = stacks
        return
    config = model.config
    family = families.family_of(model)
    for part in (config, model):
        part.__class__ = modeling_pruned.pruned_class(getattr(part, "stock_class", type(part)))
    vars(config).update(record, pruned_from=family, model_type=family)
    if has_own_code(model.stock_class):
        config.pruned_with_code = True


def rebuild(model: nn.Module, stored: Mapping[str, Any]) -> None:
    """Cuts a freshly built model to the shapes that a safetensors file records, and marks it."""
    if stored.get("format", FORMAT) > FORMAT:
        raise _newer_format("The pruned model")
    try:
        if "cuts" in stored:
            cuts = stored["cuts"]
            for path in (path for path in cuts if "blocks" in cuts[path]):
                keep_blocks(model.get_submodule(path), cuts[path]["blocks"], Surgery())
            resize(model, cuts)
        else:
            cuts = _cut_heads_again(model, stored)
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise HeadgaugeError(
            f"The checkpoint's record of pruning does not fit {type(model).__name__} "
            f"({first_line(error)}); name the model that was pruned."
        ) from error
    mark(model, {key: stored.get(key) for key in ("kept_heads", "head_layout")} | {"cuts": cuts})


def _sites(model: nn.Module, record: Mapping[str, Any]) -> list[Site]:
    entry = families.look_up(model)
    stacks = declared(record) or (entry.stacks if entry else ())
    return [site for stack in stacks for site in locate(model, stack)]


def _cut_heads_again(model: nn.Module, record: Mapping[str, Any]) -> dict[str, Any]:
    """Repeats the cut of a format 1 record, and returns the `cuts` that later formats hold."""
    keep = {name: layer["heads"] for name, layer in record["kept_heads"].items()}
    with torch.device("cpu"):  # Models are built on the meta device, and indices need values.
        sites = _sites(model, record)
        cut(sites, keep, Surgery())
    serve_caches(sites, keep)
    return cuts_of(model, attention_with_lost_heads(sites, record))


def _newer_format(what: str) -> HeadgaugeError:
    return HeadgaugeError(f"{what} has a newer format than this version reads; upgrade headgauge.")


def pruned_class(name: str | type) -> Any:
    """Returns the pruned counterpart of a model or config class, which opens any format."""
    try:
        return _accepting_format_1(modeling_pruned.pruned_class(name))
    except ValueError as error:
        raise HeadgaugeError(str(error)) from error


@functools.cache
def _accepting_format_1(base: Any) -> Any:
    """Returns a subclass that adds the `cuts` which format 1 lacks, when built or unpickled."""

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        is_format_1 = "cuts" not in vars(config)
        vars(config).setdefault("cuts", {})
        base.__init__(self, config, *args, **kwargs)
        if is_format_1:
            self.config.cuts = config.cuts = _cut_heads_again(self, vars(config))

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        record = vars(self.config)
        if "cuts" not in record:
            record["cuts"] = cuts_of(self, attention_with_lost_heads(_sites(self, record), record))

    is_model = issubclass(base, nn.Module)
    members = {"__init__": __init__, "__setstate__": __setstate__} if is_model else {}
    subclass: Any = type(base.__name__, (base,), {"__module__": base.__module__, **members})
    if not is_model:
        # Only folders of format 1 name this config class, and transformers compares the two types.
        subclass.model_type = _FORMAT_1_MODEL_TYPE
    return subclass


def stored_config(name: str, raw_config: Mapping[str, Any]) -> Any:
    """Returns the config class of a pruned folder that needs no code from there, or else None."""
    from transformers import CONFIG_MAPPING

    if not str(raw_config.get("model_type")).startswith(_MODEL_TYPE_PREFIX):
        return None
    if raw_config["model_type"] not in _MODEL_TYPES:
        raise _newer_format(name)
    if raw_config.get("pruned_with_code"):
        return None
    return modeling_pruned.pruned_class(CONFIG_MAPPING[raw_config["pruned_from"]])


def metadata_for(record: Record, source: Mapping[str, Any] | None) -> dict[str, str]:
    """Returns the safetensors metadata that holds the record, and the timm `source` if any."""
    return {METADATA_KEY: json.dumps({"format": FORMAT, **record, "source": source})}


def stored_record(path: Path) -> Record | None:
    """Returns the record in a safetensors file's metadata, or None for any other file."""
    from safetensors import safe_open

    if path.suffix != ".safetensors" or not path.is_file():
        return None
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(METADATA_KEY, "null"))
