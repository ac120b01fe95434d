"""Writes the findings on what removing a group of heads costs."""

import math
from collections.abc import Iterator

import numpy as np

from headgauge.report.words import (
    capitalised,
    decimals,
    from_to,
    listed,
    measurement,
    metric_name,
    number,
    paragraph,
    percent,
    removing,
)
from headgauge.results.ablation import Ablation, Joint
from headgauge.tasks import Task

_N_NAMED_HEADS = 5


def sentences(joint: Joint, ablation: Ablation, task: Task) -> Iterator[str]:
    """Says what the group costs, beside its single heads and random groups."""
    names = listed(joint.heads, 8)
    places = decimals(joint.low, joint.high)
    if joint.keep_only:
        action = removing(f"every head but {names}", ablation.mode)
    elif len(joint.heads) > 1:
        action = f"{removing(names, ablation.mode, len(joint.heads))} together"
    else:
        action = removing(names, ablation.mode)
    action = capitalised(action)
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
