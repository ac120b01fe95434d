"""Works out what a goal means for one model, and refuses before the work what cannot be done."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from headgauge.data.dataset import Dataset
from headgauge.engine.observing.heads import reached_layers
from headgauge.engine.variants.edits import head_units
from headgauge.errors import HeadgaugeError, Unsupported
from headgauge.heads import Head, head_name
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.models.loading.precision import stored_precision
from headgauge.models.surgery import stock
from headgauge.models.surgery.cut import head_counts
from headgauge.pruning.blocks import WholeBlock, removable_blocks
from headgauge.pruning.choosing.baselines import random_removal
from headgauge.pruning.choosing.budget import Offer
from headgauge.pruning.draft import Draft
from headgauge.pruning.figures.stopwatch import Stopwatch
from headgauge.pruning.goal import Goal
from headgauge.pruning.shipping.surgery import check_cut, parameters_saved
from headgauge.pruning.units import (
    GroupRule,
    Heads,
    Neurons,
    Removal,
    Units,
    joined,
    n_units,
    unit_points,
    units_at,
)
from headgauge.spelling import option

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, eq=False)
class Constraints:
    """Says which units may go, and what is known of their worth before any is chosen."""

    offers: Mapping[str, Offer]  # By the kind of point: "z" for heads, and "mlp" for neurons.
    blocks: Sequence[WholeBlock]  # Those that may go whole.
    # The units whose readers are refitted. Where blocks go, those are all that the data reaches.
    refitted: Sequence[Units]
    stopwatch: Stopwatch | None  # None without data.
    final_dtype: torch.dtype  # In which the user gets the weights.
    notes: Sequence[str]  # For the results.
    forecast: str  # To be said before the work.

    @property
    def kinds_cut(self) -> list[str]:
        """Returns the kinds of unit that are cut out. Any other is only zeroed."""
        return [kind for kind, offer in self.offers.items() if offer.is_cut]

    @property
    def offers_for_comparison(self) -> Mapping[str, Offer]:
        """Returns offers of which as many units can be zeroed as went, with those in blocks."""
        if not self.blocks:
            return self.offers
        by_kind: dict[str, list[Units]] = {}
        for units in self.refitted:
            by_kind.setdefault(units.point.kind, []).append(units)
        return {kind: Offer(units=u, n_wanted=0, is_cut=False) for kind, u in by_kind.items()}


def find_constraints(
    model: Attached, data: Dataset | None, goal: Goal, *, is_saved: bool
) -> Constraints:
    """Tries the cut, on the listed heads or on a random valid choice."""
    stopwatch = Stopwatch.that_fits(model, data, goal.latency_shape) if data else None
    # Whoever loads the folder gets the dtype of its files.
    final_dtype = stored_precision(model.module).dtype if is_saved else model.dtype
    stopwatch = stopwatch and stopwatch.in_dtype(model, final_dtype)
    reached = reached_layers(model, data.batch([0]).inputs if data else model.example)
    notes: list[str] = []
    blocks: list[WholeBlock] = []
    forecast = ""
    if goal.goes_by_time:
        offers, blocks = _all_that_can_be_cut(model, goal, reached, notes)
    else:
        offers = _offers(model, goal, reached, notes)
        if goal.keep_shape:
            notes.append(
                f"{option('keep_shape', True)} zeroes and cuts nothing, so it saves no space and "
                "no time."
            )
        else:
            forecast = _forecast(model, goal, [offer for offer in offers.values() if offer.is_cut])
    refitted = {units.point: units for offer in offers.values() for units in offer.units}
    if blocks:
        refitted = _plain_units(model, reached) | refitted
    return Constraints(
        offers=offers,
        blocks=blocks,
        refitted=list(refitted.values()),
        stopwatch=stopwatch,
        final_dtype=final_dtype,
        notes=notes,
        forecast=forecast,
    )


def _plain_units(model: Attached, reached: Sequence[int]) -> dict[Point, Units]:
    """Returns the units in the stacks that are `reached`, wherever their reader can be refitted."""
    stacks = {model.sites[layer].architecture.stack for layer in reached}
    return {
        units.point: units
        for units in (units_at(model, point) for point in unit_points(model))
        if units.site.architecture.stack in stacks and units.reader.is_plain
    }


def _all_that_can_be_cut(
    model: Attached, goal: Goal, reached: Sequence[int], notes: list[str]
) -> tuple[dict[str, Offer], list[WholeBlock]]:
    """Returns an offer for each kind, and the blocks. What cannot be cut is said in `notes`."""
    if goal.stock:
        stock.require_ordinary(model)
    refusals: list[Unsupported] = []

    def if_possible(noun: str, find: Callable[[], T]) -> T | None:
        try:
            return find()
        except Unsupported as reason:
            refusals.append(reason)
            notes.append(f"No {noun} are cut. {reason}")
            return None

    heads = if_possible("single heads", lambda: _offer_of_heads(model, goal, reached, is_cut=True))
    neurons = if_possible("single neurons", lambda: _offer_of_neurons(model, goal, reached, notes))
    blocks = if_possible("whole blocks", lambda: removable_blocks(model, reached))
    if not (heads or neurons or blocks):
        raise refusals[0]
    offers = {kind: offer for kind, offer in (("z", heads), ("mlp", neurons)) if offer}
    return offers, blocks or []


def _offers(
    model: Attached, goal: Goal, reached: Sequence[int], notes: list[str]
) -> dict[str, Offer]:
    """Returns an offer for each kind that the goal counts. Heads may have to be zeroed instead."""
    neurons = _offer_of_neurons(model, goal, reached, notes) if goal.takes_neurons else None
    heads = None
    if goal.takes_heads:
        try:
            heads = _offer_of_heads(model, goal, reached, is_cut=not goal.keep_shape)
        except Unsupported as reason:
            if not neurons:
                raise
            if goal.stock:  # Zeroed heads would not serve that.
                notes.append(f"Only neurons are cut. {reason}")
            else:
                notes.append(f"Heads are zeroed, and only neurons are cut. {reason}")
                heads = _offer_of_heads(model, goal, reached, is_cut=False)
    return {kind: offer for kind, offer in (("z", heads), ("mlp", neurons)) if offer}


def _offer_of_heads(model: Attached, goal: Goal, reached: Sequence[int], *, is_cut: bool) -> Offer:
    listed = goal.listed(model)
    for head in listed:
        if head.layer not in reached:
            raise HeadgaugeError(
                f"This data does not pass through {head_name(model.layers, head)}."
            )
    group_rule, allowed_counts = GroupRule(even=is_cut), None
    if goal.stock:
        group_rule, allowed_counts = _rules_of_a_stock_config(model, goal, reached)
    offer = Offer(
        units=[Heads.of(model, layer, group_rule) for layer in reached],
        n_wanted=0,
        is_cut=is_cut,
        equally=goal.stock,
        allowed_counts=allowed_counts,
    )
    # Without a fraction, all are offered, and the time or the loss decides how many go.
    count = len(listed) or round((goal.fraction or 1) * offer.total)
    offer = replace(offer, n_wanted=allowed_counts[-1] * len(reached) if allowed_counts else count)
    trial = _trial_removal(model, goal, offer)
    if not trial:
        raise HeadgaugeError(f"That fraction of {offer.total} heads is too small to remove any.")
    if is_cut:
        check_cut(Draft(model, trial))
    return offer


def _offer_of_neurons(
    model: Attached, goal: Goal, reached: Sequence[int], notes: list[str]
) -> Offer | None:
    """Returns None if no MLP was proved. Blocks that lack one are named in `notes`."""
    stacks = {model.sites[layer].architecture.stack for layer in reached}
    mlps = {i: mlp for i, mlp in enumerate(model.mlps) if mlp.site.architecture.stack in stacks}
    for mlp in mlps.values():
        for projection in (mlp.reader, *(rows.projection for rows in mlp.writers)):
            projection.require_plain()
    blocks = {model.sites[layer].block for layer in reached}
    lacking = blocks - {mlp.block for mlp in mlps.values()}
    if lacking:
        notes.append(
            f"In {len(lacking)} of {len(blocks)} blocks no single plain or gated MLP was proved, "
            "as in a mixture of experts, a block that runs twice or one that has lost its MLP. "
            "They keep their neurons."
        )
    if not mlps:
        if not goal.takes_heads:
            raise Unsupported(f"{notes[-1]} Remove heads instead, with {option('fraction')}.")
        return None
    if goal.stock:
        stock.check_neurons(model, list(mlps.values()))
    may_all_go = goal.goes_by_time and not goal.stock
    units = [Neurons.of(model, number, may_all_go=may_all_go) for number in mlps]
    total = sum(neurons.count for neurons in units)
    # Without a fraction, all are offered, and the time decides how many go.
    count = round((goal.mlp_fraction or 1) * total)
    if not count:
        raise HeadgaugeError(f"That fraction of {total} neurons would remove none.")
    offer = Offer(units=units, n_wanted=count, is_cut=not goal.keep_shape, equally=goal.stock)
    if offer.is_cut:
        check_cut(Draft(model, _trial_removal(model, goal, offer)))
    return offer


def _rules_of_a_stock_config(
    model: Attached, goal: Goal, reached: Sequence[int]
) -> tuple[GroupRule, list[int]]:
    """Returns how heads must be grouped, and how many each layer may lose, the most last."""
    site = model.sites[reached[0]]
    n_heads = len(site.heads)
    kv_heads_with = stock.head_shapes(model)  # For each number of heads that the config can state.
    if goal.goes_by_time:  # Each shape must be reached from the one before, by removing more.
        shared = len(site.kv_heads) if len(site.kv_heads) < n_heads else None
        counts = [n_heads - n for n, kv_heads in kv_heads_with.items() if kv_heads == (shared or n)]
        if not counts:
            raise Unsupported("The config can state no fewer heads with these key-value heads.")
        return GroupRule(kv_heads=shared or 0), sorted(counts)
    if listed := goal.listed(model):
        stock.check_heads(model, listed)
        kept = [head for head in site.heads if Head(reached[0], head) not in listed]
        return GroupRule(kv_heads=head_counts(site, kept)[1]), [len(listed) // len(reached)]
    fraction = goal.fraction or 0
    n_left = n_heads - round(fraction * n_heads)
    if n_left not in kv_heads_with:
        nearest = min(kv_heads_with, key=lambda n: abs(n - n_heads * (1 - fraction)))
        instead = option("fraction", round(1 - nearest / n_heads, 3))
        raise HeadgaugeError(
            f"An ordinary config of this family cannot state {n_left} of its {n_heads} heads in a "
            f"layer. The nearest is {nearest}: {instead}."
        )
    return GroupRule(kv_heads=kv_heads_with[n_left]), [n_heads - n_left]


def _trial_removal(model: Attached, goal: Goal, offer: Offer) -> Removal:
    """Returns a removal like the one to come. Where its size is still open, that is half of all."""
    if goal.heads is not None and isinstance(offer.units[0], Heads):
        return head_units(model, goal.listed(model))
    return random_removal(
        offer, offer.n_wanted if offer.n_wanted < offer.total else offer.total // 2, [0]
    )


def _forecast(model: Attached, goal: Goal, offers: Sequence[Offer]) -> str:
    trials = {offer.units[0].noun: _trial_removal(model, goal, offer) for offer in offers}
    share = parameters_saved(Draft(model, joined(*trials.values())))
    amounts = " and ".join(f"{n_units(trial):,} {noun}" for noun, trial in trials.items())
    verb = "will save" if goal.max_increase is None else "would save"
    return f"Removing {amounts} {verb} about {share:.1%} of the parameters."
