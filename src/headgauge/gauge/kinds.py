"""Defines the kinds of gauge, each as a change to one site's weights, and draws them at random.

`value` and `orthogonal` put a matrix after W_V and its inverse before W_O. `query-key` does the
same between W_Q and W_K. `permutation` reorders the heads. `norm` moves a factor from the
projections into the norm that feeds them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headgauge.errors import HeadgaugeError, Unsupported, check_choice, check_positive
from headgauge.gauge.draws import generator_for, noisy_identities, rotations, strength_of
from headgauge.heads import layer_ranges
from headgauge.models.attached.model import Attached
from headgauge.models.attached.norms import input_norm, rescaled
from headgauge.models.attached.per_head import Slot, bias_table, reordered
from headgauge.models.attached.site import Site, ValueGauge
from headgauge.models.attached.weights import LayerWeights
from headgauge.models.hooking.standing import unedited
from headgauge.models.layout.query_key import QueryKeyGauge, find_query_key_gauge
from headgauge.results.geometry import GAUGE_KINDS
from headgauge.spelling import option

_MAX_NORM_CONDITION = 9  # A norm's gain changes by a factor of at most 3, up or down.


@dataclass(frozen=True, kw_only=True, eq=False)
class Gauge:
    """Holds one change to a site's weights under which the model computes the same function."""

    map_weights: Callable[[LayerWeights], LayerWeights]
    # Where more changes than the `LayerWeights`, this returns every tensor that does.
    new_tensors: Callable[[], dict[Slot, Tensor]] | None = None
    on_values: Tensor | None = None  # The `R` that turns each `z` into `z R`.
    on_input: Tensor | None = None  # It multiplies the output of the norm before attention.
    order: Sequence[int] | None = None  # Place `i` gets head `order[i]`.
    matrices: Tensor | None = None  # Their condition numbers say how much precision is lost.
    strength: float = math.nan

    @property
    def condition(self) -> float:
        return 1.0 if self.matrices is None else float(torch.linalg.cond(self.matrices).max())


# A gauge for each site's position. Gauges can be large, so each is made when it is used.
Gauges = Mapping[int, Callable[[], Gauge]]


def value_gauge(r: Tensor, strength: float = math.nan) -> Gauge:
    """Returns the gauge that turns each key-value head's `W_V` into `W_V r`."""
    map_weights = partial(LayerWeights.with_value_gauge, r=r)
    return Gauge(map_weights=map_weights, on_values=r, matrices=r, strength=strength)


def permutation(site: Site, order: Sequence[int]) -> Gauge:
    """Returns the gauge that puts head `order[i]` in place `i`."""
    map_weights = partial(LayerWeights.with_order, order=order)
    return Gauge(map_weights=map_weights, new_tensors=partial(reordered, site, order), order=order)


def position_deciding_order(model: Attached, position: int) -> int:
    """Returns the site whose order of heads this one must follow, which is usually itself.

    Where a stack shares one table of position biases, all its layers follow the first.
    """
    stacks = [site.architecture.stack for site in model.sites]
    first = stacks.index(stacks[position])
    return position if bias_table(model.sites[first]) is None else first


def choose_layers(model: Attached, layers: str | Iterable[int | str] | None) -> list[int]:
    """Returns the positions of the sites with heads in `layers`, or of all if that is None."""
    with_heads = [position for position, site in enumerate(model.sites) if site.heads]
    if layers is None:
        return with_heads
    chosen: set[int] = set()
    for layer in layers.split(",") if isinstance(layers, str) else layers:
        chosen.update(_positions_of(model, layer))
    return [position for position in with_heads if position in chosen]


def _positions_of(model: Attached, layer: int | str) -> list[int]:
    """Reads a block's number, a range such as `2-5`, or a name such as `enc.L3`."""
    text = str(layer).strip().lower()
    first, _, last = (part.removeprefix("l") for part in text.partition("-"))
    ends = {int(end) for end in (first, last) if end.isdigit()}
    blocks = range(min(ends), max(ends) + 1) if ends else ()
    positions = [
        position
        for position, site in enumerate(model.sites)
        if site.name.lower() == text or site.index in blocks
    ]
    if not positions or not ends <= {site.index for site in model.sites}:
        raise HeadgaugeError(
            f"There is no layer {layer!r}: the layers with attention are "
            f"{layer_ranges(model.layers)}, counted from zero."
        )
    return positions


class Drawer:
    """Draws seeded random gauges of one kind, for those of `positions` that have that kind."""

    def __init__(
        self,
        model: Attached,
        kind: str,
        positions: Sequence[int],
        *,
        seed: int,
        scale: float | None = None,
        max_condition: float | None = None,
    ) -> None:
        check_choice("kind", kind, GAUGE_KINDS)
        check_positive(scale=scale)
        if max_condition is not None and not max_condition >= 1:
            raise HeadgaugeError(
                f"{option('max_condition')} must be at least 1, not {max_condition}."
            )
        model.require("gauge")
        self.model = model
        self.kind = kind
        self.seed = seed
        self.scale = scale
        self.max_condition = max_condition
        self.positions = _positions_with_kind(model, kind, positions)
        self._query_key_freedom: dict[int, QueryKeyGauge] = {}
        if kind == "query-key":
            self._query_key_freedom = _find_query_key_freedom(model, self.positions)

    def all(self, draw: int = 0) -> Gauges:
        """Returns draw number `draw` for every position."""
        return {position: partial(self.draw, position, draw) for position in self.positions}

    def draw(self, position: int, draw: int = 0) -> Gauge:
        """Returns draw number `draw` for one site. It is the same whenever it is asked for."""
        site = self.model.sites[position]
        if self.kind == "permutation":
            leader = position_deciding_order(self.model, position)
            return _random_permutation(site, generator_for(self.seed, leader, draw))
        random = generator_for(self.seed, position, draw)
        if self.kind == "norm":
            return self._norm_gauge(site, random)
        if self.kind == "orthogonal":
            n_kv_heads = len(site.kv_heads)
            return value_gauge(rotations(random, n_kv_heads, site.d_head, site.value_gauge))
        if self.kind == "value":
            r = self._matrices(site, random, site.d_head, site.value_gauge)
            return value_gauge(r, strength_of(r))
        r = self._matrices(site, random, site.rows["k"].index.shape[1], "full")
        r = self._query_key_freedom[position].narrow(r, random)
        return Gauge(map_weights=partial(LayerWeights.with_query_key_gauge, r=r), matrices=r)

    def _matrices(
        self, site: Site, random: np.random.Generator, size: int, allowed: ValueGauge
    ) -> Tensor:
        scale = self.scale or math.sqrt(size)
        r = noisy_identities(random, len(site.kv_heads), size, allowed, scale, self.max_condition)
        if self.max_condition is None:
            return r
        # These gauges are meant to be written, and the weights should keep their size.
        return r / r.square().sum(2).mean(1).sqrt()[:, None, None]

    def _norm_gauge(self, site: Site, random: np.random.Generator) -> Gauge:
        norm = input_norm(self.model, site)
        assert norm is not None
        condition = min(self.max_condition or math.inf, _MAX_NORM_CONDITION)
        max_log = math.log(condition) / 2
        factors = torch.from_numpy(random.uniform(-max_log, max_log, len(norm.gain))).exp()
        return Gauge(
            map_weights=partial(LayerWeights.with_input_divided, factors=factors),
            new_tensors=partial(rescaled, site, norm, factors),
            on_input=factors,
            matrices=torch.stack([factors.min(), factors.max()]).diag(),
        )


def _positions_with_kind(model: Attached, kind: str, positions: Sequence[int]) -> list[int]:
    """Returns those of `positions` that have this kind of gauge, and refuses if none has."""
    if kind in ("value", "orthogonal"):
        needs = "heads that stay apart until the output projection"
        suitable = [i for i in positions if model.sites[i].value_gauge != "none"]
    else:
        needs = "known Q and K"
        suitable = [i for i in positions if "q" in model.sites[i].rows]
    if kind == "norm":
        needs = "a norm before attention, and known Q and K"
        suitable = [i for i in suitable if input_norm(model, model.sites[i])]
    if not suitable:
        raise Unsupported(f"These layers have no {kind} gauge: it needs {needs}.")
    return suitable


def _find_query_key_freedom(model: Attached, positions: Sequence[int]) -> dict[int, QueryKeyGauge]:
    """Finds which matrices each site allows. Layers may differ in how they encode positions."""
    with model.evaluating(), unedited():
        calls = model.record(model.example)
        sites = {position: model.sites[position] for position in positions}
        return {i: find_query_key_gauge(site, calls[site.attention]) for i, site in sites.items()}


def _random_permutation(site: Site, random: np.random.Generator) -> Gauge:
    """Shuffles the heads within each key-value group, and then the groups."""
    groups = np.arange(len(site.heads)).reshape(len(site.kv_heads), -1)
    groups = random.permuted(groups, axis=1)
    return permutation(site, random.permutation(groups).ravel().tolist())
