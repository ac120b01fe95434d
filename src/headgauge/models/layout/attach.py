"""Attaches to a module: finds how to call it, chooses a layout for it, and has that proved."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.errors import HeadgaugeError, short_list
from headgauge.models.architecture import Architecture
from headgauge.models.attached.calling import Interface, find_interface
from headgauge.models.attached.capabilities import Capability, Origin
from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.models.hooking.tracing import hooks_firing
from headgauge.models.layout import families
from headgauge.models.layout.discover import discover
from headgauge.models.layout.finder import (
    ProvingFinder,
    ready_for_trials,
    running_exactly,
    running_in_full_view,
)
from headgauge.models.layout.locate import kept_heads
from headgauge.tasks import Task

_WHY_GAUGE_IS_NARROW = {
    "diagonal": "a gate before the output projection leaves only diagonal value gauges",
    "sign": "a norm or a clip on the values leaves only sign flips as value gauges",
    "none": "no value gauge keeps the function, as something acts across the heads",
}


@dataclass(frozen=True)
class _ChosenLayout:
    """Holds a layout that is still to be proved, and where it comes from."""

    stacks: Sequence[Architecture]
    origin: Origin
    family: str = ""
    notes: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        return f"{self.origin.value} {self.family}".rstrip()


def attach_module(
    model: nn.Module,
    *,
    architecture: Architecture | Sequence[Architecture] | None = None,
    example: Tensor | Mapping[str, Tensor] | None = None,
    task: Task | None = None,
    use_table: bool = True,
) -> Attached:
    """Returns `model` with its heads located and proved, or raises with the reason why not.

    The layout is `architecture`, or else the model's own `headgauge_architecture`, or else its
    family's entry in the table, or else what discovery finds. All are proved in the same way.
    """
    model = _unwrap(model)
    check_finite(model)
    _check_adapters(model)
    with running_exactly(model):
        interface = find_interface(model, example, task)
        bypassed = _bypassed_modules(model, interface)
    with ready_for_trials(model, interface, bypassed):
        layout = _choose_layout(model, interface, architecture, use_table=use_table)
    finder = ProvingFinder(
        model=model,
        interface=interface,
        stacks=layout.stacks,
        source=layout.source,
        pruning_record=kept_heads(model),
        bypassed=bypassed,
    )
    sites = finder.sites()
    lacks, notes_on_limits = limits_of(sites)
    config = getattr(model, "config", None)
    return Attached(
        module=model,
        sites=sites,
        spec=interface.spec,
        run=interface.run,
        example=interface.example,
        name=getattr(config, "name_or_path", "") or type(model).__name__,
        revision=getattr(config, "_commit_hash", None),
        origin=layout.origin,
        layout=f"{layout.source}, proved on the model's forward pass",
        notes=(*interface.notes, *layout.notes, *notes_on_limits),
        lacks=lacks,
        context=partial(running_in_full_view, interface, bypassed),
        finder=finder,
    )


def _unwrap(model: Any) -> nn.Module:
    """Returns the model inside any wrappers of torch.compile, data parallelism and libraries."""
    cross_encoder = getattr(sys.modules.get("sentence_transformers"), "CrossEncoder", ())
    peft = sys.modules.get("peft")
    while True:
        if hasattr(model, "_orig_mod"):
            model = model._orig_mod
        elif isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif peft is not None and isinstance(model, peft.PeftModel):
            if model.active_peft_config.is_prompt_learning:
                raise HeadgaugeError(
                    "Adapters that add prompt tokens are not supported. Those that change "
                    "weights, such as LoRA, are; or pass the base model by itself."
                )
            model = model.get_base_model()
        elif isinstance(model, cross_encoder) and len(model) == 1:
            model = model.transformers_model
        else:
            return model


def check_finite(model: nn.Module) -> None:
    """Refuses a model whose weights hold NaN or infinity."""
    for name, weight in model.named_parameters():
        is_quantised = weight.element_size() == 1 or type(weight) not in (Tensor, nn.Parameter)
        if is_quantised or weight.is_meta or not weight.is_floating_point():
            continue  # These cannot be summed.
        # The sum is quick, but can overflow on good weights.
        if not weight.sum().isfinite() and not weight.isfinite().all():
            raise HeadgaugeError(
                f"The weights {name} hold NaN or infinity; use another checkpoint."
            )


def _check_adapters(model: nn.Module) -> None:
    """Refuses an adapter on nn.MultiheadAttention, which calls no layer that could be tapped."""
    for path, module in model.named_modules():
        wraps_attention = isinstance(getattr(module, "base_layer", None), nn.MultiheadAttention)
        is_attention = isinstance(module, nn.MultiheadAttention)
        if wraps_attention or (is_attention and hasattr(module.out_proj, "base_layer")):
            raise HeadgaugeError(
                f"The heads of {path} cannot be reached through an adapter on "
                "nn.MultiheadAttention; merge the adapter first, with merge_and_unload()."
            )


def _bypassed_modules(model: nn.Module, interface: Interface) -> frozenset[nn.Module]:
    """Returns the submodules whose `forward` the model calls directly, which fires no hooks."""
    submodules = [
        module
        for module in model.modules()
        if module is not model and not isinstance(module, torch.jit.ScriptModule)
    ]
    with hooks_firing(submodules) as bypassed:
        interface.run_example()
    return frozenset(bypassed)


def _choose_layout(
    model: nn.Module,
    interface: Interface,
    architecture: Architecture | Sequence[Architecture] | None,
    *,
    use_table: bool,
) -> _ChosenLayout:
    declared = architecture or getattr(model, "headgauge_architecture", None)
    if isinstance(declared, Architecture):
        return _ChosenLayout([declared], Origin.DECLARED)
    if declared:
        return _ChosenLayout(declared, Origin.DECLARED)
    entry = families.look_up(model) if use_table else None
    if entry:
        return _ChosenLayout(entry.stacks, Origin.TABLE, family=entry.family)
    discovery = discover(model, interface.run_example)
    if not discovery.left_out:
        return _ChosenLayout(discovery.stacks, Origin.DISCOVERED)
    note = (
        f"No heads could be proved in {short_list(discovery.left_out)}, so none there are measured."
    )
    return _ChosenLayout(discovery.stacks, Origin.DISCOVERED, notes=(note,))


def limits_of(sites: Sequence[Site]) -> tuple[dict[Capability, str], list[str]]:
    """Returns the capabilities that these sites rule out, and notes on what they only narrow."""
    sites = [site for site in sites if site.heads]
    if any(site.out is None for site in sites):
        reason = "The model has no output projection"
        lacks: dict[Capability, str] = {
            "gauge": f"{reason}, so nothing could undo a gauge on its values.",
            "cut": f"{reason}, so its heads cannot be cut out or made up for.",
        }
        return lacks, []

    notes = _notes_on_entangled_values(sites)
    borrowers = [site.name for site in sites if site.lender]
    if borrowers:
        notes.append(f"Of the weights of {short_list(borrowers, 3)}, only W_O is measured.")
    for kind, why in _WHY_GAUGE_IS_NARROW.items():
        names = [site.name for site in sites if site.value_gauge == kind and not site.entanglement]
        if names:
            notes.append(
                f"In {short_list(names, 3)}, {why}; OV measures there leave that step out."
            )
    without_queries = [site.name for site in sites if "q" not in site.rows and not site.lender]
    if without_queries:
        notes.append(
            f"Q and K are not known in {short_list(without_queries, 3)}, so they are not measured."
        )
    return {}, notes


def _notes_on_entangled_values(sites: Sequence[Site]) -> list[str]:
    names_by_reason: dict[str, list[str]] = {}
    for site in sites:
        if site.entanglement:
            names_by_reason.setdefault(site.entanglement, []).append(site.name)
    return [
        f"In {short_list(names, 3)}, {reason}, so those layers have no value gauge and cannot be "
        "cut."
        for reason, names in names_by_reason.items()
    ]
