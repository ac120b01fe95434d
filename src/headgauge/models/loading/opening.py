"""Loading a model, and attaching to it."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from headgauge.data.tokens import read_npy
from headgauge.errors import HeadgaugeError, some
from headgauge.files import PathLike
from headgauge.models.attached.capabilities import Origin
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.hooking.projection import packed_linears, rows_apart
from headgauge.models.hooking.standing import edited_heads
from headgauge.models.layout.attach import attach_module
from headgauge.models.loading import scripts
from headgauge.models.loading.adapted import runnable, with_wrapper
from headgauge.models.loading.load import (
    load_module,
    names_checkpoint,
    parse_device,
    parse_dtype,
    split_factory,
)
from headgauge.models.loading.on_disk import attach_on_disk
from headgauge.models.loading.preprocessing import with_given, with_own
from headgauge.models.loading.source import refuse_revision
from headgauge.options import LoadOptions, ModelOptions
from headgauge.spelling import option

Model: TypeAlias = PathLike | nn.Module | Attached


def open_module(model: PathLike, options: LoadOptions) -> nn.Module:
    if os.fspath(model).endswith(".py"):
        return _build_script(Path(model), options)[1]
    device, ckpt = parse_device(options.get("device") or "cpu"), options.get("ckpt")
    module = load_module(
        os.fspath(model),
        ckpt=Path(ckpt) if ckpt else None,
        ckpt_key=options.get("ckpt_key"),
        revision=options.get("revision"),
        arguments=options.get("model_args"),
        dtype=parse_dtype(options.get("dtype") or "float32"),
        device_map=options.get("device_map"),
        trust=options.get("trust", False),
    )
    return module if options.get("device_map") or device.type == "cpu" else module.to(device)


def open_model(model: Model, options: ModelOptions, *, preprocess: bool = True) -> Attached:
    """Without `preprocess`, the model's own tokenizer and processor are not looked for."""
    if isinstance(model, str | os.PathLike):
        attached = _attach_named(os.fspath(model), options)
    elif isinstance(model, nn.Module | Attached):
        attached = _attach_given(model, options)
    else:
        raise HeadgaugeError(
            f"A model is a name, a path or an nn.Module, not a {type(model).__name__}."
        )
    spec = with_given(attached.spec, attached.module, options)
    if preprocess and not isinstance(model, Attached):
        spec = with_own(spec, attached.module, options)
    return replace(attached, spec=spec)


def open_weights(model: Model, options: ModelOptions) -> Attached:
    """As `open_model`, but straight from the files where that is possible."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    given = {key for key, value in options.items() if value is not False and value is not None}
    as_stored = name and given <= {"device", "revision"} and names_checkpoint(name)
    streamed = attach_on_disk(name, options.get("revision")) if as_stored else None
    return streamed or open_model(model, options)


def outermost(given: Model, model: Attached) -> nn.Module | None:
    """The caller's own module, wrappers and all. None if `model` is a copy of it."""
    module = given if isinstance(given, nn.Module) else runnable(model)
    module = runnable(given) if isinstance(given, Attached) else module
    return module if any(inner is model.module for inner in module.modules()) else None


def changed_in_place(given: Model, model: Attached) -> nn.Module:
    """What `inplace=True` returns."""
    module = outermost(given, model)
    if module is None:
        raise HeadgaugeError(
            f"{option('inplace', True)} cannot go with another {option('dtype')} or "
            f"{option('device')}."
        )
    for site in model.sites:
        for projection in site.projections:
            projection.require_plain()
    return module


def check_unedited(model: Attached) -> None:
    """Before a new model is made of this one."""
    if edited := edited_heads(model.module):
        raise HeadgaugeError(
            f"The edits of {some(edited)} are no part of the weights, so a new model would not "
            "have them; leave the `with edit(...)` block first."
        )


def _attach_module(module: nn.Module, options: ModelOptions) -> Attached:
    example = options.get("example")
    if isinstance(example, str | os.PathLike):
        example = torch.tensor(read_npy(Path(example))[:2])
    with rows_apart(module):
        attached = attach_module(
            module,
            architecture=options.get("architecture"),
            example=example,
            use_table=not options.get("discover"),
        )
    return with_wrapper(module, attached)


def _build_script(path: Path, options: LoadOptions) -> tuple[scripts.Script, nn.Module, int | None]:
    refuse_revision(options.get("revision"), f"{path} is a script")
    if fixed := [key for key in ("device", "dtype", "device_map") if options.get(key)]:
        raise HeadgaugeError(
            f"A model script sets its own device and precision; leave out {option(fixed[0])}."
        )
    ckpt = options.get("ckpt")
    return scripts.build(
        path,
        Path(ckpt) if ckpt else None,
        ckpt_key=options.get("ckpt_key"),
        arguments=options.get("model_args"),
        trust=options.get("trust", False),
    )


def _attach_named(name: str, options: ModelOptions) -> Attached:
    if name.endswith(".py"):
        built = _build_script(Path(name), options)
        return scripts.attach_script(*built, trained=bool(options.get("ckpt")))
    attached = replace(_attach_module(open_module(name, options), options), name=name)
    if not (factory := split_factory(name)):
        return attached
    untrained = f"No {option('ckpt')} was given: the weights are as the factory made them."
    return replace(
        attached,
        source_digest=hashlib.sha256(factory[0].read_bytes()).hexdigest(),
        notes=attached.notes if options.get("ckpt") else (*attached.notes, untrained),
    )


def _attach_given(model: nn.Module | Attached, options: ModelOptions) -> Attached:
    by_name = ("ckpt", "ckpt_key", "model_args", "device_map")
    if unusable := [key for key in by_name if options.get(key)]:
        raise HeadgaugeError(f"{option(unusable[0])} applies only to a model given by name.")
    refuse_revision(options.get("revision"), "this model is loaded already")
    own = runnable(model) if isinstance(model, Attached) else model
    module = _converted(own, options)
    if isinstance(model, nn.Module):
        return _attach_module(module, options)
    model.refresh()
    if options.get("architecture") or options.get("discover") or options.get("example") is not None:
        model.require("tap")
        return _inheriting(_attach_module(module, {"example": model.example, **options}), model)
    return model if module is own else reattach(model, module)


def _converted(module: nn.Module, options: ModelOptions) -> nn.Module:
    """`module`, or a copy in the dtype and on the device asked for. The caller's stays as it is."""
    weights = [p for p in module.parameters() if p.is_floating_point()]
    if not weights:
        raise HeadgaugeError(f"{type(module).__name__} has no weights, so it has no heads.")
    changes: dict[str, Any] = {}
    if (dtype := parse_dtype(options.get("dtype") or weights[0].dtype)) != weights[0].dtype:
        changes["dtype"] = dtype
    if (name := options.get("device")) and {w.device for w in weights} != {parse_device(name)}:
        changes["device"] = parse_device(name)
    if "dtype" in changes and packed_linears(module):
        raise HeadgaugeError(
            f"A quantised model takes its dtype when it is loaded; leave out {option('dtype')}."
        )
    return independent_copy(module, **changes) if changes else module


def reattach(model: Attached, module: nn.Module) -> Attached:
    """Attach to a copy of `model.module`, with all that is known about the original."""
    known = model.origin is not Origin.TABLE and not hasattr(module, "headgauge_architecture")
    stacks = model.architecture if known else None
    with rows_apart(module):
        again = attach_module(module, architecture=stacks, example=model.example)
    again = with_wrapper(module, again)
    return replace(_inheriting(again, model), origin=model.origin, layout=model.layout)


def _inheriting(new: Attached, old: Attached) -> Attached:
    own = old.spec
    spec = replace(
        new.spec, tokenizer=own.tokenizer, processor=own.processor, failures=own.failures
    )
    return replace(new, spec=spec, name=old.name, revision=old.revision)
