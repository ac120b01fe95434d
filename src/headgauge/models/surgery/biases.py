"""Gives linear layers a bias that they lack, in a way that the saved model keeps."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from headgauge.models.attached.library import network_in
from headgauge.models.attached.model import Attached
from headgauge.models.surgery.cut import Surgery
from headgauge.models.surgery.modeling_pruned import zero_bias
from headgauge.models.surgery.operation import KeptUnits, cut_and_mark
from headgauge.models.surgery.twin import (
    ConfigChanges,
    configs_in,
    difference,
    restate,
    shapes_of,
    skeleton,
)


def add_biases(model: Attached, layers: Sequence[nn.Module]) -> None:
    """Gives each of `layers` a bias of zeros.

    If the family's config has a switch for those biases, the model stays an ordinary one, and gets
    zeros wherever else the switch asks for a bias. Otherwise it is marked as a pruned model is.
    """
    for changes, switched_layers in _switches(network_in(model.module)):
        if set(layers) <= set(switched_layers):
            surgery = Surgery()
            _add_zeros(switched_layers, surgery)
            if difference(model, changes) is None:
                restate(network_in(model.module), changes, surgery)
                return
            surgery.undo()
    _add_zeros(layers, Surgery())
    cut_and_mark(model, KeptUnits(), grown=layers)


def _add_zeros(layers: Sequence[nn.Module], surgery: Surgery) -> None:
    for layer in layers:
        surgery.set(layer._parameters, "bias", zero_bias(layer))


def _switches(network: Any) -> Iterator[tuple[ConfigChanges, list[nn.Module]]]:
    """Yields each change of the config that adds only biases, with the layers that get one.

    The keys are guessed from their names, and a twin shows what each does.
    """
    if network is None or hasattr(network, "stock_class"):
        return
    old_shapes = shapes_of(skeleton(network, {}))
    for path, config in configs_in(network.config).items():
        for name in [name for name, is_on in vars(config).items() if is_on is False]:
            changes: ConfigChanges = {(path, name): True}
            new_shapes = shapes_of(skeleton(network, changes)) if "bias" in name else {}
            added = [parameter.rpartition(".") for parameter in new_shapes.keys() - old_shapes]
            if added and all(last == "bias" for _, _, last in added):
                yield changes, [network.get_submodule(layer) for layer, _, _ in added]
