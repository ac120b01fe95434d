"""The model that transformers would build from a changed config, to be compared with a cut one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from headgauge.errors import cause
from headgauge.models.attached.library import transformers_call
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import evaluating, tensors_in
from headgauge.models.hooking.standing import unedited
from headgauge.models.surgery.modeling_pruned import ConfigView
from headgauge.models.surgery.narrowing import SHAPE_ERRORS, tolerance
from headgauge.tolerances import relative_error

Setting = tuple[tuple[str, ...], str]  # The way to a config within the model's, and a name in it.
Changes = dict[Setting, int]


def configs_in(config: Any) -> dict[tuple[str, ...], Any]:
    found: dict[tuple[str, ...], Any] = {(): config}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            found |= {(name, *way): inner for way, inner in configs_in(part).items()}
    return found


def _built(
    module: Any, changes: Changes, weightless: Callable[[], AbstractContextManager[Any]]
) -> Any:
    """By way of the stored form, so that it meets the checks that loading makes."""
    stored = module.config.to_dict()
    for (way, name), value in changes.items():
        part = stored
        for step in way:
            part = part[step]
        part[name] = value
    config = type(module.config).from_dict(stored)
    with weightless(), torch.random.fork_rng(devices=[]):
        return type(module)._from_config(
            config, attn_implementation=module.config._attn_implementation, dtype=module.dtype
        )


def skeleton(module: nn.Module, changes: Changes) -> nn.Module | None:
    """Without weights. None where the family refuses the config."""
    try:
        return _built(module, changes, lambda: torch.device("meta"))
    except Exception:  # Configs validate with errors of their own, and models with any.
        return None


def shapes_of(module: nn.Module | None) -> dict[str, torch.Size]:
    held = module.named_parameters(remove_duplicate=False) if module is not None else ()
    return {name: parameter.shape for name, parameter in held}


def difference(model: Attached, changes: Changes) -> str | None:
    """How a stock model around the tensors of this cut one differs from it, as a clause."""
    import accelerate

    module: Any = model.module
    if not (shapes := shapes_of(skeleton(module, changes))):
        return "transformers refuses such a config"
    if wrong := sorted(name for name, _ in shapes.items() ^ shapes_of(module).items()):
        return f"{wrong[0]} would have another shape"
    # Its buffers are its own, since the config may feed them, as it does rotary frequencies.
    twin = _built(module, changes, lambda: accelerate.init_empty_weights(include_buffers=False))
    twin.load_state_dict(module.state_dict(), assign=True)
    for name, buffer in module.named_buffers(remove_duplicate=False):
        owner, _, own = name.rpartition(".")
        buffers = twin.get_submodule(owner)._buffers
        if buffers.get(own) is not None:
            buffers[own] = buffers[own].to(buffer)
    if len({*getattr(module, "hf_device_map", {}).values()}) > 1:
        accelerate.dispatch_model(twin, module.hf_device_map)
    try:
        with model.evaluating(), evaluating(twin), unedited():
            outputs = [tensors_in(transformers_call(m)(model.example))[0] for m in (twin, module)]
    except torch.OutOfMemoryError:
        raise
    except SHAPE_ERRORS as error:
        return f"the model would not run ({cause(error)})"
    if (apart := relative_error(*outputs)) <= tolerance(model.dtype):
        return None
    return f"more than shapes depends on that number, and the output would be off by {apart:.2g}"


def restate(module: Any, changes: Changes) -> None:
    """Make the changes in the model's own config, and in the copies that its parts hold."""
    configs, held = configs_in(module.config), []
    for part in module.modules():
        if isinstance(view := vars(part).get("config"), ConfigView):
            vars(part)["config"] = view.shared
        held.append(vars(part).get("config"))
    copies = [config for config in held if not any(config is own for own in configs.values())]
    for (way, name), value in changes.items():
        for config in (configs[way], *(c for c in copies if type(c) is type(configs[way]))):
            setattr(config, name, value)
