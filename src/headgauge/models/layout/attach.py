"""From a module to an attached model: choose where its layout comes from, and prove it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.errors import HeadgaugeError, some
from headgauge.models.architecture import Architecture
from headgauge.models.attached.calling import Interface, find_interface
from headgauge.models.attached.capabilities import Capability, Origin
from headgauge.models.attached.library import is_transformers
from headgauge.models.attached.mlp import Mlp
from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.models.hooking.attention_kernel import any_dtype_attention
from headgauge.models.hooking.patching import evaluating, matmul_precision
from headgauge.models.hooking.standing import unedited
from headgauge.models.hooking.tracing import hooks_firing, record_calls
from headgauge.models.layout import families
from headgauge.models.layout.discover import discover
from headgauge.models.layout.locate import LayoutError, locate
from headgauge.models.layout.mlps import find_mlps
from headgauge.models.layout.prove import prove, prove_by_queries
from headgauge.models.layout.reuse import link_to_lenders

_NARROWED = {
    "diagonal": "a gate before the output projection leaves only diagonal value gauges",
    "sign": "a norm or a clip on the values leaves only sign flips as value gauges",
    "none": "no value gauge keeps the function, as something acts across the heads",
}


def unwrap(model: Any) -> nn.Module:
    """The model inside torch.compile, data-parallel and PEFT wrappers."""
    while True:
        if hasattr(model, "_orig_mod"):
            model = model._orig_mod
        elif isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif (peft := sys.modules.get("peft")) and isinstance(model, peft.PeftModel):
            if model.active_peft_config.is_prompt_learning:
                raise HeadgaugeError("Adapters that add prompt tokens are not supported.")
            model = model.get_base_model()
        else:
            return model


@contextmanager
def _exactly(model: nn.Module) -> Iterator[None]:
    with evaluating(model), matmul_precision(tf32=False), unedited():
        yield


@contextmanager
def _proving(model: nn.Module, bypassed: Iterable[nn.Module]) -> Iterator[None]:
    with _exactly(model), any_dtype_attention(model), hooks_firing(bypassed):
        yield


def attach_module(
    model: nn.Module,
    *,
    architecture: Architecture | Sequence[Architecture] | None = None,
    example: Tensor | Mapping[str, Tensor] | None = None,
    use_table: bool = True,
) -> Attached:
    model = unwrap(model)
    check_finite(model)
    _check_adapters(model)
    architecture = architecture or getattr(model, "headgauge_architecture", None)
    entry = families.look_up(model) if use_table and not architecture else None
    stacks: Sequence[Architecture]
    with _exactly(model):
        calling = find_interface(model, example)
        hookable = (m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule))
        with hooks_firing(m for m in hookable if m is not model) as bypassed:
            calling.run(calling.example)
    with _proving(model, bypassed):
        notes = list(calling.notes)
        if architecture:
            stacks = [architecture] if isinstance(architecture, Architecture) else architecture
            origin = Origin.DECLARED
        elif entry:
            stacks, origin = entry.stacks, Origin.TABLE
        else:
            discovery = discover(model, lambda: calling.run(calling.example))
            stacks, origin = discovery.stacks, Origin.DISCOVERED
            if discovery.left_out:
                notes.append(
                    f"Left out, as no heads were proved there: {some(discovery.left_out)}."
                )
    layout = f"{origin.value} {entry.family}" if entry else origin.value
    finder = _Finder(model, calling, stacks, layout, kept_heads(model), frozenset(bypassed))
    sites, config = finder.sites(), getattr(model, "config", None)
    lacks, limits = limits_of(sites)
    return Attached(
        module=model,
        sites=sites,
        spec=calling.spec,
        run=calling.run,
        example=calling.example,
        name=getattr(config, "name_or_path", "") or type(model).__name__,
        revision=getattr(config, "_commit_hash", None),
        origin=origin,
        layout=f"{layout}, proved on the model's forward pass",
        notes=(*notes, *limits),
        lacks=lacks,
        context=partial(hooks_firing, finder.bypassed),
        finder=finder,
    )


@dataclass(frozen=True, eq=False)
class _Finder:
    model: nn.Module
    calling: Interface
    stacks: Sequence[Architecture]
    layout: str
    kept: Any  # The record of pruning that `stacks` go with.
    bypassed: frozenset[nn.Module]  # The model calls their `forward` itself.

    def sites(self) -> list[Site]:
        stacks = self.stacks
        if kept_heads(self.model) != self.kept:  # A declared head count would no longer hold.
            stacks = getattr(self.model, "headgauge_architecture", stacks)
        try:
            with _proving(self.model, self.bypassed):
                sites = _proved_sites(self.model, stacks, self.calling)
        except LayoutError as error:
            raise HeadgaugeError(
                f"The layout ({self.layout}) does not fit {type(self.model).__name__}: "
                f"{str(error).rstrip('.')}."
            ) from error
        for site in sites:
            site.bypassed = self.bypassed
        return sites

    def mlps(self, sites: Sequence[Site]) -> list[Mlp]:
        with _proving(self.model, self.bypassed):
            return find_mlps(self.model, sites, lambda: self.calling.run(self.calling.example))


def check_finite(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        checkable = weight.is_floating_point() and weight.element_size() > 1 and not weight.is_meta
        checkable &= type(weight) in (Tensor, nn.Parameter)  # Quantised ones cannot be summed.
        # The sum is quick, but can overflow on good weights.
        if checkable and not weight.sum().isfinite() and not weight.isfinite().all():
            raise HeadgaugeError(
                f"The weights {name} hold NaN or infinity; use another checkpoint."
            )


def _check_adapters(model: nn.Module) -> None:
    """nn.MultiheadAttention reads weights and calls no layer, which leaves nothing to tap."""
    for path, module in model.named_modules():
        wraps = isinstance(getattr(module, "base_layer", None), nn.MultiheadAttention)
        own = isinstance(module, nn.MultiheadAttention) and hasattr(module.out_proj, "base_layer")
        if wraps or own:
            raise HeadgaugeError(
                f"The heads of {path} cannot be reached through an adapter on "
                "nn.MultiheadAttention; merge the adapter first, with merge_and_unload()."
            )


def kept_heads(model: nn.Module) -> Any:
    """The record that pruning leaves on a model, if any."""
    return getattr(getattr(model, "config", None), "kept_heads", getattr(model, "kept_heads", None))


def _proved_sites(
    model: nn.Module, stacks: Sequence[Architecture], calling: Interface
) -> list[Site]:
    located = {s.attention: s for stack in stacks for s in locate(model, stack, kept_heads(model))}
    if len({site.name for site in located.values()}) < len(located):
        raise LayoutError("two stacks give their layers the same names; set stack= on each")
    calls = record_calls(located, lambda: calling.run(calling.example))
    # A decoder that runs without an encoder never calls its cross-attention.
    expected = (site for site in located.values() if site.architecture.stack != "cross")
    if idle := [site.name for site in expected if site.attention not in calls]:
        raise LayoutError(f"the attention of {some(idle)} was never called")
    sites = [located[attention] for attention in calls]
    query_key: dict[Any, bool] = {}
    for site in filter(lambda site: site.heads, sites):
        build = (site.architecture, len(site.heads), len(site.kv_heads))
        try:
            if site.architecture.fusion == "reused":
                prove_by_queries(site, calls[site.attention])
            else:
                prove(site, calls[site.attention], query_key=query_key.get(build))
        except LayoutError as error:
            raise LayoutError(f"in {site.name}, {error}") from error
        query_key[build] = "q" in site.rows
    live = [site for site in sites if site.heads]
    if unlinked := link_to_lenders(live, lambda: calling.run(calling.example)):
        raise LayoutError(f"no earlier layer's values reach {some(s.name for s in unlinked)}")
    if not is_transformers(model):
        _find_batch_axis(live, calling)
    return sites


def _find_batch_axis(sites: list[Site], calling: Interface) -> None:
    """Tell (batch, seq) from (seq, batch) at each tap, and refuse examples that leak."""
    shapes: dict[Site, list[torch.Size]] = {site: [] for site in sites}

    def watch(site: Site) -> Callable[[Tensor], Tensor]:
        return lambda raw: (shapes[site].append(raw.shape), raw)[1]  # type: ignore[func-returns-value]

    one = {key: value[:1] for key, value in calling.example.items()}
    other = {key: value if "mask" in key else value.roll(1, -1) for key, value in one.items()}
    two = {key: torch.cat([one[key], other[key]]) for key in one}
    with ExitStack() as stack:
        for site in sites:
            stack.enter_context(site.tap().raw(watch(site)))
        # Under a causal mask, only the later example would see the other.
        alone, together = torch.cat([calling.run(one), calling.run(other)]), calling.run(two)
    noise = max(1e-3, 8 * torch.finfo(alone.dtype).eps) * alone.abs().max()
    by_example = len(together) == 2 and together.shape == alone.shape
    if not by_example or not (together - alone).abs().max() <= noise:
        raise LayoutError(
            "its output for one example depends on the others in the batch; wrap it so that "
            "the first axis of its input and output is the batch"
        )
    for site, seen in shapes.items():
        site.seq_first = seen[0][0] == seen[-1][0]


def limits_of(sites: Sequence[Site]) -> tuple[dict[Capability, str], list[str]]:
    """What these sites rule out, and notes on what they narrow."""
    sites = [site for site in sites if site.heads]
    if any(site.out is None for site in sites):
        reason = "The model has no output projection"
        return {
            "gauge": f"{reason}, so nothing could undo a gauge on its values.",
            "cut": f"{reason}, so its heads cannot be cut out or made up for.",
        }, []
    entangled: dict[str, list[str]] = {}
    for site in sites:
        if site.entanglement:
            entangled.setdefault(site.entanglement, []).append(site.name)
    notes = [
        f"In {some(names, 3)}, {why}, so those layers have no value gauge and cannot be cut."
        for why, names in entangled.items()
    ]
    if borrowers := [site.name for site in sites if site.lender]:
        notes.append(f"Of the weights of {some(borrowers, 3)}, only W_O is measured.")
    sites = [site for site in sites if not site.lender]
    apart = [site for site in sites if not site.entanglement]
    notes += [
        f"In {some(narrowed, 3)}, {why}; OV measures there leave that step out."
        for kind, why in _NARROWED.items()
        if (narrowed := [site.name for site in apart if site.value_gauge == kind])
    ]
    if unproved := [site.name for site in sites if "q" not in site.rows]:
        notes.append(f"Q and K are not known in {some(unproved, 3)}, so they are not measured.")
    return {}, notes
