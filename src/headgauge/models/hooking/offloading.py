"""Reaches the weights that accelerate keeps on disk or on the CPU, and brings in for each call."""

from typing import Any

from torch import Tensor, nn


def offloading_hooks(module: nn.Module) -> list[Any]:
    """Returns the hooks by which accelerate brings in the weights of this one module."""
    outer_hook = vars(module).get("_hf_hook")
    hooks = getattr(outer_hook, "hooks", [outer_hook])  # It may stand for a sequence of hooks.
    return [hook for hook in hooks if getattr(hook, "offload", False)]


def is_offloaded(root: nn.Module) -> bool:
    """Returns whether any weight in or below `root` is offloaded."""
    return any(offloading_hooks(module) for module in root.modules())


def fetched(module: nn.Module, name: str) -> Tensor:
    """Returns the values of `module`'s tensor `name`, as a call of the module would get them."""
    tensor = getattr(module, name).detach()
    hooks = offloading_hooks(module)
    if not hooks or not tensor.is_meta:
        return tensor
    return hooks[0].weights_map[name].detach().to(tensor.dtype).to(hooks[0].execution_device)


def undo_offloading(root: nn.Module) -> None:
    """Brings all offloaded weights in for good, and takes accelerate's hooks off."""
    was_offloaded = is_offloaded(root)
    hooked_modules = [module for module in root.modules() if "_hf_hook" in vars(module)]
    for module in hooked_modules:
        for hook in offloading_hooks(module):
            _load_weights(module, hook)
        _remove_hook(module)
    if was_offloaded and hasattr(root, "tie_weights"):  # Each was loaded as a copy of its own.
        root.tie_weights()  # type: ignore[operator]


def _load_weights(module: nn.Module, hook: Any) -> None:
    for path, placeholder in module.state_dict().items():
        owner_path, _, name = path.rpartition(".")
        is_served_by_hook = hook.place_submodules or not owner_path
        if placeholder.is_meta and is_served_by_hook:
            values = hook.weights_map[path].detach().to(placeholder.dtype, copy=True)
            owner = module.get_submodule(owner_path)
            setattr(owner, name, nn.Parameter(values) if name in owner._parameters else values)


def _remove_hook(module: nn.Module) -> None:
    attributes = vars(module)
    for name in ("_hf_hook", "to", "cuda", "hf_device_map"):
        attributes.pop(name, None)
    original_forward = attributes.pop("_old_forward")
    if getattr(original_forward, "__func__", None) is type(module).forward:
        attributes.pop("forward", None)
    else:
        attributes["forward"] = original_forward
