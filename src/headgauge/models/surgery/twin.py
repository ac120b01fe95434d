"""Compares a cut model with its twin: what transformers builds from a changed config."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from headgauge.errors import first_line, raise_if_out_of_memory
from headgauge.models.attached.library import network_in, transformers_call
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import evaluating, tensors_in
from headgauge.models.hooking.standing import unedited
from headgauge.models.surgery.cut import Surgery
from headgauge.models.surgery.narrowing import SHAPE_ERRORS
from headgauge.tolerances import relative_error, step_tolerance

# The path from the model's config to one inside it, such as ("text_config",), and a name there.
ConfigKey = tuple[tuple[str, ...], str]
ConfigChanges = dict[ConfigKey, Any]


def configs_in(config: Any) -> dict[tuple[str, ...], Any]:
    """Returns the config and all those nested in it, by their paths."""
    configs: dict[tuple[str, ...], Any] = {(): config}
    for name in config.sub_configs:
        if (sub_config := getattr(config, name, None)) is not None:
            configs |= {(name, *path): inner for path, inner in configs_in(sub_config).items()}
    return configs


def _build(
    module: Any, changes: ConfigChanges, without_weights: AbstractContextManager[Any]
) -> Any:
    """Builds the twin from the config's stored form, so that it meets the checks of loading."""
    stored = module.config.to_dict()
    for (path, name), value in changes.items():
        section = stored
        for step in path:
            section = section[step]
        section[name] = value
    config = type(module.config).from_dict(stored)
    with without_weights, torch.random.fork_rng(devices=[]):
        return type(module)._from_config(
            config, attn_implementation=module.config._attn_implementation, dtype=module.dtype
        )


def skeleton(module: nn.Module, changes: ConfigChanges) -> nn.Module | None:
    """Returns the twin without weights, or None where the family refuses the config."""
    try:
        return _build(module, changes, torch.device("meta"))
    except Exception as error:  # Configs validate with errors of their own, and models with any.
        raise_if_out_of_memory(error)
        return None


def shapes_of(module: nn.Module | None) -> dict[str, torch.Size]:
    """Returns the shape of each parameter, or nothing for a twin that could not be built."""
    if module is None:
        return {}
    parameters = module.named_parameters(remove_duplicate=False)
    return {name: parameter.shape for name, parameter in parameters}


def _runnable_twin(module: Any, changes: ConfigChanges) -> nn.Module:
    """Returns the twin around the very tensors of `module`, on the same devices."""
    import accelerate

    # It makes buffers of its own, since the config may feed them, as it does rotary frequencies.
    twin = _build(module, changes, accelerate.init_empty_weights(include_buffers=False))
    twin.load_state_dict(module.state_dict(), assign=True)
    for path, buffer in module.named_buffers(remove_duplicate=False):
        owner, _, name = path.rpartition(".")
        twin_buffers = twin.get_submodule(owner)._buffers
        if twin_buffers.get(name) is not None:
            twin_buffers[name] = twin_buffers[name].to(buffer)
    if len(set(getattr(module, "hf_device_map", {}).values())) > 1:
        accelerate.dispatch_model(twin, module.hf_device_map)
    return twin


def difference(model: Attached, changes: ConfigChanges) -> str | None:
    """Says in a clause how the twin differs from this cut model, or returns None if it does not."""
    module = network_in(model.module)
    twin_shapes = shapes_of(skeleton(module, changes))
    if not twin_shapes:
        return "transformers refuses such a config"
    if misshapen := sorted(name for name, _ in twin_shapes.items() ^ shapes_of(module).items()):
        return f"{misshapen[0]} would have another shape"
    twin = _runnable_twin(module, changes)
    try:
        with model.evaluating(), evaluating(twin), unedited():
            twin_output = tensors_in(transformers_call(twin)(model.example))[0]
            expected = tensors_in(transformers_call(module)(model.example))[0]
    except SHAPE_ERRORS as failure:
        raise_if_out_of_memory(failure)
        return f"the model would not run ({first_line(failure)})"
    error = relative_error(twin_output, expected)
    if error <= step_tolerance(model.dtype):  # Both run the same code on the same tensors.
        return None
    return f"more than shapes depends on that number, and the output would be off by {error:.2g}"


def restate(module: Any, changes: ConfigChanges, surgery: Surgery) -> None:
    """Makes the changes in the model's config, and in the copies of it that its modules hold."""
    configs = configs_in(module.config)
    held = (vars(submodule).get("config") for submodule in module.modules())
    copies = [copy for copy in held if not any(copy is config for config in configs.values())]
    for (path, name), value in changes.items():
        alike = [copy for copy in copies if type(copy) is type(configs[path])]
        for config in (configs[path], *alike):
            surgery.set(vars(config), name, value)
