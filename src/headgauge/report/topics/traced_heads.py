"""Writes the findings of a trace on single heads: their direct shares, and their positions."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from headgauge.heads import Head, head_name
from headgauge.report.words import (
    Detail,
    an_interval,
    decimals,
    listed,
    number,
    quoted,
)
from headgauge.results.circuits import Circuit
from headgauge.results.layers import measured, ranked
from headgauge.results.results import Sections

_N_NAMED_HEADS = 3
_NOTABLE_SHARE = 0.05  # A head works against the answer if it takes this much of the baseline.


class LargestPatch(NamedTuple):
    """Holds the position at which patching one head changes the metric most, and the damage."""

    head: Head
    position: int
    damage: float


def sentences(results: Sections) -> Iterator[str]:
    """Says which heads write the answer, and at which positions heads matter."""
    circuit = results.circuit
    if circuit:
        yield from _direct_shares(results, circuit)
        yield from _patches_by_position(results, circuit)


def _direct_shares(results: Sections, circuit: Circuit) -> Iterator[str]:
    if not circuit.direct:
        return
    shares = measured(circuit.direct)
    largest_first = ranked(circuit.direct)

    def with_shares(heads: Sequence[Head]) -> str:
        return listed(
            [f"{head_name(results.layers, head)} ({shares[head]:+.2f})" for head in heads]
        )

    leaders = [head for head in largest_first[:_N_NAMED_HEADS] if shares[head] > 0]
    text = "No head adds to the logit difference directly, with no later layer in between."
    if leaders:
        text = (
            "Among the heads, the largest direct contributions to the logit difference, with no "
            f"later layer in between, come from {with_shares(leaders)}. That is "
            f"{sum(shares[head] for head in leaders):.2f} of its {circuit.baseline:z.2f}."
        )
    others = circuit.direct_other or {}
    largest_other = max(others, key=others.__getitem__, default=None)
    if largest_other and others[largest_other] > max(0, *shares.values()):
        text += (
            f" More than any head gives comes from {largest_other} ({others[largest_other]:+.2f})."
        )
    threshold = -_NOTABLE_SHARE * abs(circuit.baseline)
    opposing = [head for head in reversed(largest_first) if shares[head] < threshold][:2]
    if opposing:
        verb = "works" if len(opposing) == 1 else "work"
        text += f" {with_shares(opposing)} {verb} most directly against the answer."
    yield text


def largest_patches(circuit: Circuit, n_heads: int | None = None) -> list[LargestPatch]:
    """Returns the largest patch of each of the `n_heads` heads whose patches do most."""
    patches = []
    for layer, damages_by_head in enumerate(circuit.by_position or ()):
        for head_number, damages in enumerate(damages_by_head):
            if np.isfinite(damages).all() and damages.any():
                position = int(abs(damages).argmax())
                head = Head(layer, head_number)
                patches.append(LargestPatch(head, position, float(damages[position])))
    return sorted(patches, key=lambda patch: -abs(patch.damage))[:n_heads]


def _patches_by_position(results: Sections, circuit: Circuit) -> Iterator[str]:
    descriptions = []
    tokens = circuit.patched_tokens or {}
    for patch in largest_patches(circuit, _N_NAMED_HEADS):
        head = head_name(results.layers, patch.head)
        place = f"position {patch.position}"
        if head in tokens:
            place += f", {quoted(tokens[head])}"
        descriptions.append(f"{head} at {place} ({_with_interval(circuit, patch)})")
    if descriptions:
        yield (
            "Giving one head its counterfactual value at one position costs (+) or gains (-) most "
            f"for {'; '.join(descriptions)}."
            + (" Each token is from the prompt in which that patch does most." if tokens else "")
        )
    n_estimated = sum(
        int((n_exact < circuit.n_examples).sum()) for n_exact in circuit.by_position_n_exact or ()
    )
    if n_estimated:
        yield Detail(
            f"To save time, {n_estimated:,} of the patches by position were not run on every "
            "row. The gradient's estimates stand in there, checked against exact runs."
        )


def _with_interval(circuit: Circuit, patch: LargestPatch) -> str:
    if not (circuit.by_position_low and circuit.by_position_high):
        return f"{patch.damage:+.2g}"
    low, high = (
        float(ends[patch.head.layer][patch.head.number, patch.position])
        for ends in (circuit.by_position_low, circuit.by_position_high)
    )
    damage = number(patch.damage, decimals(low, high), signed=True)
    return f"{damage}, with {an_interval(low, high)}" if math.isfinite(low) else damage
