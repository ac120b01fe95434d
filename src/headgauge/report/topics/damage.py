"""Writes the findings on what removing heads costs, one at a time and as a group."""

import math
from collections.abc import Iterator

import numpy as np

from headgauge import intervals
from headgauge.errors import short_list
from headgauge.heads import Head, all_heads, parse_head
from headgauge.report.words import (
    Detail,
    count,
    decimals,
    from_to,
    listed,
    measurement,
    metric_name,
    number,
    paragraph,
    percent,
    task_named,
)
from headgauge.results.ablation import Ablation, Joint
from headgauge.results.layers import PerLayer, measured, value_of
from headgauge.results.pruning import DISTANCES
from headgauge.results.results import Sections
from headgauge.tasks import Task

_NOTABLE_DAMAGE = 0.01
_N_NAMED_HEADS = 5
_TREATMENTS = {"zero": "zeroed", "mean": "replaced by its mean", "resample": "resampled"}


def sentences(results: Sections) -> Iterator[str]:
    """Yields the findings on the group, the leading head and all heads, and then their limits."""
    ablation = results.ablation
    if not ablation:
        return
    n_measured = len(measured(ablation.delta))
    if ablation.joint:
        yield from _group_sentences(ablation.joint, ablation, task_named(results.run.task))
    if n_measured == 1:
        yield one_head_sentence(results, ablation, ablation.ranking[0])
    elif n_measured > 1:
        yield _leading_head(results, ablation)
        yield from _all_heads(ablation)
    yield from _intact_model(ablation)
    yield from _method(ablation)
    yield from _rounding(ablation, results.run.dtype)


def one_head_sentence(results: Sections, ablation: Ablation, name: str) -> str:
    """Says how the head `name` was removed, and what that did to the metric."""
    effect = _effect(ablation, parse_head(results.layers, name), task_named(results.run.task))
    return f"With the output of {name} {_TREATMENTS[ablation.mode]}, {effect}."


def _effect(ablation: Ablation, head: Head, task: Task) -> str:
    """Returns a clause such as "the loss rises by 1.80 nats (95% interval ...) from 3.21"."""
    metric = ablation.metric
    name = metric_name(metric.name, task)
    delta = value_of(ablation.delta, head)
    low, high = value_of(ablation.low, head), value_of(ablation.high, head)
    if metric.name in DISTANCES:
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
    low = value_of(ablation.low, head)
    if name in (ablation.tied or ()):
        standing = "ranks first, in a tie"
    elif low <= 0:
        standing = "ranks first, but does not clearly matter"
    elif any(delta >= low for other, delta in deltas.items() if other != head):
        standing = "ranks first, but is not clearly ahead"
    else:
        standing = "matters most"
    effect = _effect(ablation, head, task_named(results.run.task))
    text = f"{name} {standing}: with its output {_TREATMENTS[ablation.mode]}, {effect}."
    if len(deltas) < len(all_heads(results.layers)):
        text = f"Of the {len(deltas)} heads measured, {text}"
    followers = ablation.top(ablation.raced_top or _N_NAMED_HEADS)[1:]
    if followers and len(deltas) > 2:
        verb = "comes" if len(followers) == 1 else "come"
        text += f" Next {verb} {listed(followers, 12)}."
    return text


def _all_heads(ablation: Ablation) -> Iterator[str]:
    """Says for how many heads the damage is beyond noise, and how large it usually is."""
    deltas = measured(ablation.delta)
    lows, highs = measured(ablation.low), measured(ablation.high)
    floor = ablation.noise_floor or 0
    n_above_zero = sum(lows[head] > 0 and deltas[head] > floor for head in lows)
    n_below_zero = sum(highs[head] < 0 and deltas[head] < -floor for head in highs)
    if lows:
        yield (
            "A head's damage is how much worse the model does without that head. The damage is "
            f"clearly above zero for {n_above_zero} of {len(deltas)} heads and clearly below for "
            f"{n_below_zero}; chance alone would put about {len(lows) * intervals.TAIL:.0f} on "
            "each side."
        )
    n_notable = sum(delta > _NOTABLE_DAMAGE for delta in deltas.values())
    yield Detail(
        f"The damage is above {_NOTABLE_DAMAGE} for {n_notable} of {len(deltas)} heads, and its "
        f"median is {np.median(list(deltas.values())):.2g}. Each head was removed alone, so a "
        "small damage may only mean that other heads cover for that head."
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


def _group_sentences(joint: Joint, ablation: Ablation, task: Task) -> Iterator[str]:
    names = listed(joint.heads, 8)
    places = decimals(joint.low, joint.high)
    if joint.keep_only:
        action = f"Removing every head but {names}"
    elif len(joint.heads) > 1:
        action = f"Removing {names} together"
    else:
        action = f"Removing {names}"
    cost = f"{action} costs {measurement(joint.delta, joint.low, joint.high, ablation.metric.unit)}"
    if joint.left is not None:
        cost += (
            f": the {metric_name(ablation.metric.name, task)} goes from "
            f"{number(ablation.baseline, places)} to {number(joint.left, places)}"
        )
    yield f"{cost}. {group_comparisons(joint)}"
    if joint.recovered is not None:
        yield (
            "On a scale from a model with no heads (0%) to the intact model (100%), the model with "
            f"the remaining heads scores {percent(joint.recovered)}."
        )
    if joint.restored:
        yield _restored_heads(joint)


def group_comparisons(joint: Joint) -> str:
    """Sets the cost of a group beside that of its heads one at a time, and of random groups."""
    places = decimals(joint.low, joint.high)
    singles = ""
    if math.isfinite(joint.sum_of_singles) and len(joint.heads) > 1:
        total = number(joint.sum_of_singles, places)
        singles = f"Removing the same heads one at a time costs {total} in all."
    controls = "The model has no other group of that size to compare with."
    if joint.controls:
        action = "Keeping only" if joint.keep_only else "Removing"
        group = "a random head" if len(joint.heads) == 1 else f"{len(joint.heads)} random heads"
        costs = from_to(number(min(joint.controls), places), number(max(joint.controls), places))
        controls = f"{action} {group} instead costs {costs}."
    return paragraph([singles, controls])


def _restored_heads(joint: Joint) -> str:
    """Names the heads that win back most when each is put back into the removed group."""
    places = decimals(joint.low, joint.high)
    best_first = sorted(joint.restored, key=lambda name: -np.nan_to_num(joint.restored[name]))
    gains = []
    for name in best_first[:_N_NAMED_HEADS]:
        gain = number(joint.restored[name], places)
        if joint.low > 0:  # A share of a cost that may be zero would mean nothing.
            gain += f" ({percent(joint.restored[name] / joint.delta)})"
        gains.append(f"{gain} for {name}")
    return f"Putting back one removed head lowers the group's cost by {listed(gains)}."
