"""Writes the findings on how much of what zeroing a head costs is its constant output."""

from collections.abc import Iterator

from headgauge.heads import Head, parse_head
from headgauge.report.words import Detail, decimals, listed, measurement, number, percent
from headgauge.results.ablation import Ablation, least_real_damage
from headgauge.results.layers import value_of
from headgauge.results.probes import Probe
from headgauge.results.results import Sections

_N_NAMED_HEADS = 5
_NEGLIGIBLE = 0.005  # A smaller share would be written as 0%.
_WHAT_ZEROING_DOES = "Zeroing a head also takes away its constant output"


def sentences(results: Sections, ablation: Ablation) -> Iterator[str]:
    """Sets the heads that lead under zeroing against their means, or says that nothing did."""
    if ablation.mode != "zero" or not ablation.ranking:
        return
    work = ablation.beyond_mean
    if not work:
        yield (
            f"{_WHAT_ZEROING_DOES}. This run did not measure how much of a damage is only that, "
            "which the mode “mean” leaves out."
        )
        return
    leader, *followers = ablation.top(_N_NAMED_HEADS)
    head = parse_head(results.layers, leader)
    delta, low, high = (value_of(t, head) for t in (ablation.delta, ablation.low, ablation.high))
    yield (
        f"{_WHAT_ZEROING_DOES}. {leader} ranks first when zeroed, at a cost of "
        f"{measurement(delta, low, high, ablation.metric.unit)}. "
        f"{constant_part(ablation, head, least_real_damage(ablation))}"
    )
    costs = []
    for name in followers:
        head = parse_head(results.layers, name)
        zeroed, by_mean = (
            number(value_of(t.delta, head), decimals(value_of(t.low, head), value_of(t.high, head)))
            for t in (ablation, work)
        )
        costs.append(f"{name} ({zeroed}, and {by_mean} with its mean)")
    if costs:
        yield Detail(f"Next when zeroed {'comes' if len(costs) == 1 else 'come'} {listed(costs)}.")


def constant_part(sweep: Ablation | Probe, head: Head, floor: float) -> str:
    """Says what a zeroed head costs by its mean, and so what share of its damage is constant.

    A damage under `floor` may be rounding.
    """
    by_mean = sweep.beyond_mean
    assert by_mean
    zeroed, zeroed_low = value_of(sweep.delta, head), value_of(sweep.low, head)
    work, low, high = (value_of(t, head) for t in (by_mean.delta, by_mean.low, by_mean.high))
    cost = (
        "nothing" if max(abs(work), abs(low), abs(high)) < floor else measurement(work, low, high)
    )
    text = f"With its mean in place it costs {cost}"
    if not (zeroed_low > 0 and zeroed > floor and low <= high):  # A share would mean nothing.
        return f"{text}."
    if high < zeroed_low:
        share = "all" if work < max(floor, _NEGLIGIBLE * zeroed) else percent(1 - work / zeroed)
        return f"{text}, so the constant output is about {share} of the damage."
    if low > zeroed / 2:
        return f"{text}, so most of the damage is the loss of its work."
    return f"{text}."
