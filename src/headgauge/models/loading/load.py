"""Loads an `nn.Module` by name: a folder, a hub name, `timm:NAME` or `file.py:factory`."""

import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.errors import HeadgaugeError, check_choice, first_line
from headgauge.models.loading import hub
from headgauge.models.loading.adapted import load_adapted
from headgauge.models.loading.checkpoint import read_checkpoint
from headgauge.models.loading.filling import fill_from_trainer, without_wrappers
from headgauge.models.loading.saving import WEIGHTS
from headgauge.models.loading.source import ADAPTER_CONFIG, Source, explained, refuse_revision
from headgauge.models.loading.task_head import model_class, skeleton
from headgauge.models.loading.user_code import beside, build_with_factory, split_factory
from headgauge.models.surgery import pruned
from headgauge.spelling import option

_DTYPES = ("float32", "float64", "bfloat16", "float16")
_TIMM_PREPROCESSING = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
_TIMM_ARCHITECTURE = re.compile(r"[\w.]+")  # Any other name points at a file or a host.


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, _DTYPES)
    return getattr(torch, name)


def parse_device(device: str | torch.device) -> torch.device:
    """Returns the device once it has held a tensor. "auto" is the accelerator, or else the CPU."""
    if device == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.zeros(1, device=device).device
    except Exception as error:
        raise HeadgaugeError(
            f"The device {device} cannot be used ({first_line(error)})."
        ) from error


def load_module(
    name: str,
    *,
    ckpt: Path | None = None,
    ckpt_key: str | None = None,
    revision: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
    device_map: str | None = None,
    trust: bool = False,
) -> nn.Module:
    """Returns the model that `name` stands for, with the weights of `ckpt` if that is given."""
    if revision and name.startswith("timm:"):
        raise HeadgaugeError(f"timm takes a revision in the name: timm:hf-hub:NAME@{revision}.")
    if not is_for_transformers(name):
        refuse_revision(revision, f"{name} is on this machine")
    preprocessing = {}
    if stored_source := _stored_timm_source(name):
        ckpt = Path(name, WEIGHTS)
        name = f"timm:{stored_source['timm']}"
        arguments = _shape_arguments(stored_source)
        preprocessing = _preprocessing_in(stored_source.get("preprocessing", {}))
    file_and_factory = split_factory(name)
    # A model that was pickled whole names the module of its class.
    with beside(file_and_factory[0]) if file_and_factory else nullcontext():
        state = read_checkpoint(ckpt, key=ckpt_key, trust=trust)[0] if ckpt else None
    if file_and_factory:
        model = build_with_factory(*file_and_factory, arguments or {})
    elif name.startswith("timm:"):
        model = _build_timm(name.removeprefix("timm:"), state, arguments or {})
        vars(model)["pretrained_cfg"].update(preprocessing)
    else:
        hub.check_arguments(arguments)
        with hub.quiet_transformers():
            source = Source.pinned(name, revision, trust=trust)
        return _load_transformers(source, state, arguments, dtype, device_map)
    if device_map:
        raise HeadgaugeError(f"{option('device_map')} needs a model of the transformers library.")
    if ckpt and state is not None:
        if record := pruned.stored_record(ckpt):
            pruned.rebuild(model, record)
        fill_from_trainer(model, state, ckpt)
    return model.to(dtype).eval()


def _load_transformers(
    source: Source,
    state: dict[str, Tensor] | None,
    arguments: Mapping[str, Any] | None,
    dtype: torch.dtype,
    device_map: str | None,
) -> nn.Module:
    if source.file(ADAPTER_CONFIG):
        if state is not None:
            raise HeadgaugeError(
                f"{source.name} holds an adapter, so it is unclear what {option('ckpt')} replaces; "
                "name the base model instead."
            )
        return load_adapted(source, arguments=arguments, dtype=dtype, device_map=device_map)
    config = hub.load_config(source, arguments)
    if state is not None:
        with hub.quiet_transformers(), explained(source.name, source.revision):
            stated_model = skeleton(model_class(source, config, ()), config)
        state = without_wrappers(state, stated_model, "The checkpoint")
    return hub.load_pretrained(source, config, state=state, dtype=dtype, device_map=device_map)


def is_for_transformers(name: str) -> bool:
    """Says whether transformers opens `name`, which is then no script, factory or timm model."""
    is_code = name.endswith(".py") or split_factory(name)
    return not (is_code or name.startswith("timm:") or is_timm_folder(name))


def is_timm_folder(name: str) -> bool:
    """Says whether `name` is a folder with a pruned timm model."""
    return bool(_stored_timm_source(name))


def _stored_timm_source(name: str) -> Mapping[str, Any] | None:
    """Returns what `timm_source` gave when the folder `name` was saved, if it is such a folder."""
    if not os.path.isdir(name) or Path(name, "config.json").exists():  # noqa: PTH112
        return None
    record = pruned.stored_record(Path(name, WEIGHTS)) or {}
    return record.get("source")


def _shape_arguments(stored_source: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a folder's arguments for timm, less any that could point at other files or hosts."""
    if not _TIMM_ARCHITECTURE.fullmatch(stored_source["timm"]):
        raise HeadgaugeError(f"{stored_source['timm']!r} is not the name of a timm architecture.")
    return {
        key: value
        for key, value in stored_source["arguments"].items()
        if not key.startswith(("pretrained", "checkpoint", "cache"))
    }


def _preprocessing_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in _TIMM_PREPROCESSING if key in settings}


def timm_source(model: Any) -> dict[str, Any] | None:
    """Returns the name and arguments that build a timm model again, if they are known."""
    settings = getattr(model, "pretrained_cfg", {})
    # It goes with the weights, so the architecture's name would not bring it back.
    preprocessing = _preprocessing_in(settings)
    loaded_from = vars(model).get("headgauge_source", {})
    if "timm" in loaded_from:
        return loaded_from | {"preprocessing": preprocessing}
    name = settings.get("architecture")
    if not name or hasattr(model, "kept_heads"):
        return None
    import timm

    arguments = {"num_classes": model.num_classes}
    with torch.device("meta"):
        rebuilt = timm.create_model(name, **arguments)
    if repr(rebuilt) != repr(model) or _head_counts(rebuilt) != _head_counts(model):
        return None  # The caller gave further arguments, which we do not know.
    return {"timm": name, "arguments": arguments, "preprocessing": preprocessing}


def _head_counts(model: nn.Module) -> list[int]:
    return [getattr(module, "num_heads", 0) for module in model.modules()]


def _build_timm(
    name: str, state: dict[str, Tensor] | None, arguments: Mapping[str, Any]
) -> nn.Module:
    """Builds a timm model: with its pretrained weights, or else in the shape that `state` fits."""
    try:
        import timm
    except (ImportError, RuntimeError) as error:
        raise HeadgaugeError(
            "timm: models need timm and torchvision, the extra headgauge[timm] "
            f"({first_line(error)})."
        ) from error
    arguments = {"pretrained": state is None, **arguments}
    with explained(f"timm:{name}"):
        if state is not None and "num_classes" not in arguments:
            with torch.device("meta"):
                empty = timm.create_model(name, **arguments | {"pretrained": False})
            classifiers = empty.pretrained_cfg.get("classifier") or "head"
            classifier = classifiers if isinstance(classifiers, str) else classifiers[0]
            own_state = without_wrappers(state, empty, "The checkpoint")
            arguments["num_classes"] = len(own_state.get(f"{classifier}.weight", ()))
        model = timm.create_model(name, **arguments)
    if _TIMM_ARCHITECTURE.fullmatch(name):
        shape_arguments = _shape_arguments({"timm": name, "arguments": arguments})
        vars(model)["headgauge_source"] = {"timm": name, "arguments": shape_arguments}
    return model
