"""Writes the findings on what removing each head costs."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from headgauge import intervals
from headgauge.heads import Head, all_heads, parse_head
from headgauge.report.topics import constants, groups
from headgauge.report.words import (
    Detail,
    count,
    decimals,
    from_to,
    listed,
    measurement,
    metric_name,
    number,
    percent,
    short_list,
    task_named,
)
from headgauge.results.ablation import Ablation, by_work
from headgauge.results.layers import PerLayer, measured, value_of
from headgauge.results.probes import Probe
from headgauge.results.pruning import DISTANCES
from headgauge.results.results import Sections

_NOTABLE_DAMAGE = 0.01
_N_NAMED_HEADS = 5
_TREATMENTS = {"zero": "zeroed", "mean": "replaced by its mean", "resample": "resampled"}


def sentences(results: Sections) -> Iterator[str]:
    """Yields the findings on the group, the leading head and all heads, and then their limits.

    Where the heads' work was measured, that ranks them.
    """
    ablation = results.ablation
    if not ablation:
        return
    work = by_work(ablation)
    if ablation.joint:
        yield from groups.sentences(ablation.joint, ablation, task_named(results.run.task))
    if len(work.ranking) == 1:
        yield one_head_sentence(results, work, work.ranking[0])
    elif work.ranking:
        yield _leading_head(results, work)
    yield from constants.sentences(results, ablation)
    if len(work.ranking) > 1:
        yield from _all_heads(work, is_work=work is not ablation)
    yield from _intact_model(ablation)
    yield from _method(work)
    yield from _rounding(ablation, results.run.dtype)


def one_head_sentence(results: Sections, ablation: Ablation, name: str) -> str:
    """Says how the head `name` was removed, and what that did to the metric."""
    effect = _effect(results, ablation, parse_head(results.layers, name))
    return f"With the output of {name} {_TREATMENTS[ablation.mode]}, {effect}."


def _effect(results: Sections, ablation: Ablation, head: Head) -> str:
    """Returns a clause such as "the loss rises by 1.80 nats (95% interval ...) from 3.21"."""
    metric = ablation.metric
    name = metric_name(metric.name, task_named(results.run.task))
    delta = value_of(ablation.delta, head)
    low, high = value_of(ablation.low, head), value_of(ablation.high, head)
    if metric.name in DISTANCES and results.run.edited:
        name += " to the unedited model"
    elif metric.name in DISTANCES:
        return f"the {name} from the intact model is {measurement(delta, low, high)}"
    if delta >= 0:
        verb = "falls" if metric.higher_is_better else "rises"
        amount = measurement(delta, low, high, metric.unit)
    else:
        verb = "rises" if metric.higher_is_better else "falls"
        amount = measurement(-delta, -high, -low, metric.unit)
    return f"the {name} {verb} by {amount} from {number(ablation.baseline, decimals(low, high))}"


def _leading_head(results: Sections, ablation: Ablation) -> str:
    """Names the most damaging of several heads, says how clear its lead is, and who follows."""
    name = ablation.ranking[0]
    head = parse_head(results.layers, name)
    deltas = measured(ablation.delta)
    floor = ablation.noise_floor or 0
    place = (
        "ranks first, in a tie"
        if name in (ablation.tied or ())
        else standing(ablation, head, floor)
    )
    effect = _effect(results, ablation, head)
    text = f"{name} {place}: with its output {_TREATMENTS[ablation.mode]}, {effect}."
    if len(deltas) < len(all_heads(results.layers)):
        text = f"Of the {len(deltas)} heads measured, {text}"
    followers = ablation.top(ablation.raced_top or _N_NAMED_HEADS)[1:]
    if not ablation.raced_top:  # The order of heads that may do nothing is that of their noise.
        followers = list(
            itertools.takewhile(
                lambda other: _may_matter(ablation, parse_head(results.layers, other), floor),
                followers,
            )
        )
    if followers and len(deltas) > 2:
        verb = "comes" if len(followers) == 1 else "come"
        text += f" Next {verb} {listed(followers, 12)}."
    return text


def standing(sweep: Ablation | Probe, leader: Head, noise_floor: float = 0) -> str:
    """Says of the head with the largest damage no more than the intervals allow."""
    deltas = measured(sweep.delta)
    lead, low = deltas.pop(leader), value_of(sweep.low, leader)
    if not _may_matter(sweep, leader, noise_floor):
        return "ranks first, but does not clearly matter"
    if math.isnan(low):  # One example gives no interval.
        return "ranks first"
    for other, delta in deltas.items():
        facing_arms = math.hypot(lead - low, value_of(sweep.high, other) - delta)
        if lead - delta <= max(facing_arms, noise_floor):
            return "ranks first, but is not clearly ahead"
    # Under zeroing, a head may lead by its constant output alone.
    return "costs most" if sweep.mode == "zero" else "matters most"


def _may_matter(sweep: Ablation | Probe, head: Head, noise_floor: float) -> bool:
    """Says whether a head's damage is above the floor, and any interval of it above zero."""
    return value_of(sweep.delta, head) > noise_floor and not value_of(sweep.low, head) <= 0


def _all_heads(ablation: Ablation, *, is_work: bool) -> Iterator[str]:
    """Says for how many heads the damage is beyond noise, and how large it usually is."""
    measure, removal = "damage", "without that head"
    if is_work:
        measure, removal = "work", "with the head's mean in its place"
    deltas = measured(ablation.delta)
    lows, highs = measured(ablation.low), measured(ablation.high)
    floor = ablation.noise_floor or 0
    n_above_zero = sum(lows[head] > 0 and deltas[head] > floor for head in lows)
    n_below_zero = sum(highs[head] < 0 and deltas[head] < -floor for head in highs)
    if lows:
        yield (
            f"A head's {measure} is how much worse the model does {removal}. The {measure} is "
            f"clearly above zero for {n_above_zero} of {len(deltas)} heads and clearly below for "
            f"{n_below_zero}; chance alone would put about {len(lows) * intervals.TAIL:.0f} on "
            "each side."
        )
    n_notable = sum(delta > _NOTABLE_DAMAGE for delta in deltas.values())
    yield Detail(
        f"The {measure} is above {_NOTABLE_DAMAGE} for {n_notable} of {len(deltas)} heads, and "
        f"its median is {np.median(list(deltas.values())):.2g}. Each head was removed alone, so a "
        "small figure may only mean that other heads cover for that head."
    )


def _intact_model(ablation: Ablation) -> Iterator[str]:
    if ablation.accuracy is not None:
        yield f"The intact model's accuracy is {percent(ablation.accuracy, 1)}."
    sanity = ablation.sanity
    if sanity and sanity.n_right is not None and not sanity.doubts:
        yield (
            f"The intact model gives the whole answer on {sanity.n_right} of "
            f"{count(sanity.n_examples, 'row')}."
        )


def _method(ablation: Ablation) -> Iterator[str]:
    """Says how the damages were measured, where that is more than an exact sweep."""
    if ablation.resampled_from:
        yield f"A resampled head takes the values that it has on the {ablation.resampled_from}."
    n_examples = max(measured(ablation.n).values(), default=0)
    yield from gradient_remark("The damages", ablation.n_exact, n_examples)
    k = ablation.raced_top
    if not k:
        return
    yield Detail(
        f"The search for the top {k} stops measuring a head once that head is clearly in or out, "
        "so some intervals may be wide."
    )
    if ablation.tied:
        inside = [name for name in ablation.top(k) if name in ablation.tied]
        outside = [name for name in ablation.tied if name not in inside]
        yield (
            f"The top {k} ends in a tie: {short_list(inside, 12)} (inside) cannot be told from "
            f"{short_list(outside, 12)} (outside), so other examples could give another top {k}."
        )


def gradient_remark(subject: str, n_exact: PerLayer | None, n_examples: float) -> Iterator[str]:
    """Says that `subject`, a plural, rests on the gradient, unless all was measured exactly."""
    exact_counts = measured(n_exact or ()).values()
    if exact_counts and min(exact_counts) < n_examples:
        how_many = from_to(f"{min(exact_counts):,.0f}", f"{max(exact_counts):,.0f}")
        yield (
            f"{subject} are the gradient's estimates on {n_examples:,.0f} examples, corrected by "
            f"really removing each head on {how_many} of those examples."
        )


def _rounding(ablation: Ablation, dtype: str) -> Iterator[str]:
    """Says which heads the limits of floating-point arithmetic affect."""
    floor = ablation.noise_floor
    if floor is not None:
        n_smaller = sum(abs(delta) < floor for delta in measured(ablation.delta).values())
        yield (
            f"In a spot check against float32, rounding in {dtype} changed a damage by up to "
            f"{number(floor)}. Any smaller damage is marked as noise, which applies to "
            f"{count(n_smaller, 'head')}."
        )
    if ablation.non_finite:
        yield (
            f"The ranking leaves out {listed(ablation.non_finite)}, whose removal gives an output "
            "that is not finite."
        )
