"""Attaches to a model, however the user gave it: by name, as a module, or attached already."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from headgauge.data.tokens import read_npy
from headgauge.errors import HeadgaugeError, check_choice, short_list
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
    is_for_transformers,
    load_module,
    parse_device,
    parse_dtype,
)
from headgauge.models.loading.on_disk import attach_on_disk
from headgauge.models.loading.preprocessing import (
    with_models_preprocessors,
    with_tokenizer,
    with_users_preprocessors,
)
from headgauge.models.loading.source import refuse_revision
from headgauge.models.loading.user_code import split_factory
from headgauge.options import LoadOptions, ModelOptions
from headgauge.spelling import option
from headgauge.tasks import CAUSAL, TASKS

Model: TypeAlias = PathLike | nn.Module | Attached


def open_module(model: PathLike, options: LoadOptions) -> nn.Module:
    """Loads a model by its name or path, without attaching to it."""
    if os.fspath(model).endswith(".py"):
        _, module, _ = _build_script(Path(model), options)
        return module
    device = parse_device(options.get("device") or "cpu")
    module = load_module(
        os.fspath(model),
        ckpt=_ckpt_path(options),
        ckpt_key=options.get("ckpt_key"),
        revision=options.get("revision"),
        arguments=options.get("model_args"),
        dtype=parse_dtype(options.get("dtype") or "float32"),
        device_map=options.get("device_map"),
        trust=options.get("trust", False),
    )
    return module if options.get("device_map") or device.type == "cpu" else module.to(device)


def open_model(model: Model, options: ModelOptions, *, preprocess: bool = True) -> Attached:
    """Returns the attached model. With `preprocess`, its tokenizer and processor are looked for."""
    if options.get("task") is not None:
        check_choice("task", options["task"], TASKS)
    if isinstance(model, str | os.PathLike):
        attached = _attach_named(os.fspath(model), options)
    elif isinstance(model, nn.Module | Attached):
        attached = _attach_loaded(model, options)
    else:
        raise HeadgaugeError(
            f"A model is a name, a path or an nn.Module, not a {type(model).__name__}."
        )
    spec = with_users_preprocessors(attached.spec, attached.module, options)
    if preprocess and not isinstance(model, Attached):
        spec = with_models_preprocessors(spec, attached.module, options)
    return replace(attached, spec=spec)


def open_weights(model: Model, options: ModelOptions) -> Attached:
    """Opens a model only to read its weights, which are left on disk where that is possible."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    options_set = {
        key for key, value in options.items() if value is not False and value is not None
    }
    if name and options_set <= {"device", "revision"} and is_for_transformers(name):
        on_disk = attach_on_disk(name, options.get("revision"))
        if on_disk is not None:
            return on_disk
    return open_model(model, options)


def outermost(argument: Model, model: Attached) -> nn.Module | None:
    """Returns the caller's module with its wrappers, or None if `model` is a copy of it.

    `argument` is what the caller passed, and `model` is what was opened from that.
    """
    if isinstance(argument, nn.Module):
        module = argument
    elif isinstance(argument, Attached):
        module = runnable(argument)
    else:
        module = runnable(model)
    return module if any(inner is model.module for inner in module.modules()) else None


def changed_in_place(argument: Model, model: Attached) -> nn.Module:
    """Returns the module that `inplace=True` will change, or refuses if it cannot be changed."""
    module = outermost(argument, model)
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
    """Refuses to make a new model of one that is inside a `with edit(...)` block."""
    if edited := edited_heads(model.module):
        raise HeadgaugeError(
            f"The edits of {short_list(edited)} are no part of the weights, so a new model would "
            "not have them; leave the `with edit(...)` block first."
        )


def _ckpt_path(options: LoadOptions) -> Path | None:
    ckpt = options.get("ckpt")
    return Path(ckpt) if ckpt else None


def _attach_module(module: nn.Module, options: ModelOptions) -> Attached:
    example = options.get("example")
    if isinstance(example, str | os.PathLike):
        example = torch.tensor(read_npy(Path(example))[:2])
    with rows_apart(module):
        attached = attach_module(
            module,
            architecture=options.get("architecture"),
            example=example,
            task=TASKS.get(options.get("task") or ""),
            use_table=not options.get("discover"),
        )
    return with_wrapper(module, attached)


def _build_script(path: Path, options: LoadOptions) -> tuple[scripts.Script, nn.Module, int | None]:
    refuse_revision(options.get("revision"), f"{path} is a script")
    for key in ("device", "dtype", "device_map"):
        if options.get(key):
            raise HeadgaugeError(
                f"A model script sets its own device and precision; leave out {option(key)}."
            )
    return scripts.build(
        path,
        _ckpt_path(options),
        ckpt_key=options.get("ckpt_key"),
        arguments=options.get("model_args"),
        trust=options.get("trust", False),
    )


def _attach_named(name: str, options: ModelOptions) -> Attached:
    if name.endswith(".py"):
        if options.get("task") not in (None, CAUSAL.name):
            raise HeadgaugeError(
                f"A model script predicts the next token; leave out {option('task')}."
            )
        script, module, step = _build_script(Path(name), options)
        return scripts.attach_script(script, module, step, trained=bool(options.get("ckpt")))
    attached = replace(_attach_module(open_module(name, options), options), name=name)
    file_and_factory = split_factory(name)
    if not file_and_factory:
        return attached
    file, _ = file_and_factory
    notes = attached.notes
    if not options.get("ckpt"):
        notes += (f"No {option('ckpt')} was given: the weights are as the factory made them.",)
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    return replace(attached, source_digest=digest, notes=notes)


def _attach_loaded(model: nn.Module | Attached, options: ModelOptions) -> Attached:
    """Attaches to a model that the caller holds, or to a copy if it must be converted."""
    for key in ("ckpt", "ckpt_key", "model_args", "device_map"):
        if options.get(key):
            raise HeadgaugeError(f"{option(key)} applies only to a model given by name.")
    refuse_revision(options.get("revision"), "this model is loaded already")
    original = runnable(model) if isinstance(model, Attached) else model
    module = _converted(original, options)
    if isinstance(model, nn.Module):
        return _attach_module(module, options)
    model.refresh()
    task = options.get("task") or _declared_task(model)
    if options.get("architecture") or options.get("discover") or options.get("example") is not None:
        model.require("tap")
        attached = _attach_module(module, {"example": model.example, **options, "task": task})
        return _inheriting(attached, model)
    if task != _declared_task(model):
        model.require("tap")
        return reattach(model, module, task=task)
    return model if module is original else reattach(model, module)


def _declared_task(model: Attached) -> str | None:
    return model.spec.task.name if model.spec.task_is_declared else None


def _converted(module: nn.Module, options: ModelOptions) -> nn.Module:
    """Returns `module`, or a copy in the dtype and on the device that were asked for."""
    weights = [parameter for parameter in module.parameters() if parameter.is_floating_point()]
    if not weights:
        raise HeadgaugeError(f"{type(module).__name__} has no weights, so it has no heads.")
    changes: dict[str, Any] = {}
    dtype = parse_dtype(options.get("dtype") or weights[0].dtype)
    if dtype != weights[0].dtype:
        changes["dtype"] = dtype
    if device_name := options.get("device"):
        device = parse_device(device_name)
        if any(weight.device != device for weight in weights):
            changes["device"] = device
    if "dtype" in changes and packed_linears(module):
        raise HeadgaugeError(
            f"A quantised model takes its dtype when it is loaded; leave out {option('dtype')}."
        )
    return independent_copy(module, **changes) if changes else module


def reattach(model: Attached, module: nn.Module, *, task: str | None = None) -> Attached:
    """Attaches to a copy of `model.module`, with all that is known about the original."""
    finds_its_layout = model.origin is Origin.TABLE or hasattr(module, "headgauge_architecture")
    stacks = None if finds_its_layout else model.architecture
    task = task or _declared_task(model)
    options: ModelOptions = {"architecture": stacks, "example": model.example, "task": task}
    attached = _attach_module(module, options)
    return replace(_inheriting(attached, model), origin=model.origin, layout=model.layout)


def _inheriting(new: Attached, old: Attached) -> Attached:
    """Returns `new` with the name, revision, tokenizer and processor of `old`."""
    spec = replace(
        new.spec, processor=old.spec.processor, given=old.spec.given, failures=old.spec.failures
    )
    if old.spec.tokenizer is not None:
        spec = with_tokenizer(spec, old.spec.tokenizer)
    return replace(new, spec=spec, name=old.name, revision=old.revision)
