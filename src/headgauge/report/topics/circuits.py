"""Writes the findings on how heads work together on one task."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from headgauge.heads import Head, head_name
from headgauge.report.words import (
    Detail,
    an_interval,
    count,
    decimals,
    listed,
    measurement,
    metric_name,
    number,
    paragraph,
    percent,
    quoted,
    task_named,
)
from headgauge.results.circuits import SUFFICIENT_WITHIN, Circuit, Edge, Faithfulness
from headgauge.results.layers import measured, ranked
from headgauge.results.results import Sections
from headgauge.tasks import Task

Key = TypeVar("Key")
_INPUT_NAMES = {"q": "queries", "k": "keys", "v": "values"}
_N_NAMED_HEADS = 3
_N_STEPS_BACK = 4
_NOTABLE_SHARE = 0.05  # A head works against the answer if it takes this much of the baseline.


class LargestPatch(NamedTuple):
    """Holds the position at which patching one head changes the metric most, and the damage."""

    head: Head
    position: int
    damage: float


def unclear(circuit: Circuit) -> str:
    """Returns the warning for a model that does no better on prompts than on counterfactuals."""
    return (
        f"The model does not clearly do this task: it scores {number(circuit.baseline)} on the "
        f"prompts and {number(circuit.counterfactual)} on their counterfactuals, which should "
        "lack the cue to the answer. The prompts' lead has "
        f"{an_interval(circuit.gap_low, circuit.gap_high)}. There may be no circuit to find."
    )


def edge_sentences(results: Sections) -> Iterator[str]:
    """Says how well the model does the task, and which edges carry it."""
    circuit = results.circuit
    if not circuit:
        return
    opening = [_scores(circuit, task_named(results.run.task))]
    if circuit.edges:
        opening.append("An edge is a path from one part of the model to a later part.")
    if circuit.faithfulness and circuit.is_clear:
        opening.append(_faithfulness(circuit, results.run.settings.get("eval_data") is not None))
    yield paragraph(opening)
    roles = pattern_roles(circuit)
    chain = paragraph(_chain_of_heads(circuit.edges[: circuit.n_main_edges], roles))
    if chain:
        yield chain
    yield from _patched_edges(circuit)


def pattern_roles(circuit: Circuit) -> dict[str, str]:
    """Returns for some heads the role that their attention shows, such as "previous token"."""
    return {head: role.replace("_", " ") for head, role in (circuit.roles or {}).items()}


def _scores(circuit: Circuit, task: Task) -> str:
    places = decimals(circuit.gap_low, circuit.gap_high)
    name = metric_name(circuit.metric.name, task)
    if circuit.metric.name in ("logit_diff", "prob_diff"):
        name += " between the right and the wrong answer"
    return (
        f"The {name} is {number(circuit.baseline, places)} on "
        f"{count(circuit.n_examples, 'prompt')}, and {number(circuit.counterfactual, places)} on "
        "the counterfactuals, which should lack the cue to the answer."
    )


def _faithfulness(circuit: Circuit, has_own_data: bool) -> str:
    """Describes the smallest circuit that suffices, or else the one that comes closest."""
    point = circuit.main_circuit
    assert point
    heads = {edge.source for edge in circuit.edges[: point.n_edges] if _is_head(edge.source)}
    # Evaluation data may hold the very rows that ranked the edges.
    prompts = count(circuit.n_held_out, "evaluation prompt" if has_own_data else "held-out prompt")
    opening = "The smallest circuit found that does the task alone"
    if circuit.n_sufficient is None:
        within = percent(SUFFICIENT_WITHIN)
        opening = f"No circuit that was tried comes within {within} of the model. The closest"
    return (
        f"{opening} has {point.n_edges:,} of the {circuit.total_edges:,} edges, and "
        f"{count(len(heads), 'head')}. On {prompts}, it {recovery(circuit, point)}"
    )


def recovery(circuit: Circuit, point: Faithfulness) -> str:
    """Says how close one circuit comes to the whole model, from the verb on."""
    text = f"recovers {percent(point.recovered)} of the gap between prompts and counterfactuals"
    if math.isfinite(point.low):
        text += f" (95% interval {percent(point.low)} to {percent(point.high)})"
    if circuit.counterfactual_kl is not None:
        text += (
            f". Its prediction differs from the whole model's by a KL divergence of "
            f"{point.kl:z.2f} nats, against {circuit.counterfactual_kl:z.2f} with no edge"
        )
    return f"{text}."


def _chain_of_heads(edges: Sequence[Edge], roles: Mapping[str, str]) -> Iterator[str]:
    """Names the heads that feed the output most, then the heads that feed those, and so on."""
    helpful_edges = [edge for edge in edges if _is_head(edge.source) and _helps(edge)]
    targets = ["output"]
    named_heads: set[str] = set()
    for _ in range(_N_STEPS_BACK):
        incoming = [
            edge
            for edge in helpful_edges
            if edge.target in targets and edge.source not in named_heads
        ]
        if not incoming:
            return
        main_input = _largest_totals((edge.input, edge.best) for edge in incoming)[0]
        incoming = [edge for edge in incoming if edge.input == main_input]
        sources = _largest_totals((edge.source, edge.best) for edge in incoming)
        if main_input is None:  # Of all targets here, only the output has a single input.
            destination = "the model's output directly"
        else:
            reached = {edge.target for edge in incoming if edge.source in sources}
            fed_heads = listed([name for name in targets if name in reached], conjunction="or")
            destination = f"the {_INPUT_NAMES[main_input]} of {fed_heads}"
        # A head that writes the answer does so by the task's own cues, whatever it does on repeats.
        feeders = [
            f"{name} ({roles[name]})" if main_input and name in roles else name for name in sources
        ]
        yield f"{listed(feeders)} {'feeds' if len(sources) == 1 else 'feed'} {destination}."
        targets = sources
        named_heads.update(sources)


def _is_head(part: str) -> bool:
    return part[-1].isdigit()  # The other names end in a word.


def _helps(edge: Edge) -> bool:
    """Says whether patching the edge does damage: beyond any interval, or else by estimate."""
    return edge.best > 0 and (edge.low is None or not edge.low <= 0)


def _largest_totals(amounts: Iterable[tuple[Key, float]]) -> list[Key]:
    """Adds up the amounts of each key, and returns the few keys with the largest totals."""
    totals: dict[Key, float] = {}
    for key, amount in amounts:
        totals[key] = totals.get(key, 0.0) + amount
    return sorted(totals, key=lambda key: -totals[key])[:_N_NAMED_HEADS]


def _patched_edges(circuit: Circuit) -> Iterator[str]:
    """Names the edge with the largest exact effect, and says how good the estimates were."""
    patched = [
        edge for edge in circuit.edges if edge.delta is not None and math.isfinite(edge.delta)
    ]
    if not patched:
        return
    largest = max(patched, key=lambda edge: abs(edge.best))
    assert largest.low is not None and largest.high is not None
    target = "the output" if largest.target == "output" else largest.target
    if largest.input:
        target = f"the {_INPUT_NAMES[largest.input]} of {target}"
    source = "the embedding" if largest.source == "embed" else largest.source
    text = (
        "To patch an edge is to give it its value on the counterfactual. Of the "
        f"{count(len(patched), 'edge')} patched, the one from {source} to {target} has the largest "
        f"effect: a cost of {measurement(largest.best, largest.low, largest.high)}."
    )
    if len(patched) < circuit.total_edges:
        text += " The other edges have only the gradient's estimates."
    yield text
    ratios = [edge.estimate / edge.best for edge in patched if edge.best]
    if ratios and circuit.estimated_by == circuit.metric.name:
        low, high = np.quantile(ratios, [0.1, 0.9])
        yield Detail(
            f"For most of the patched edges, the gradient's estimate is {low:.1f} to {high:.1f} "
            "times the measured cost."
        )


def head_sentences(results: Sections) -> Iterator[str]:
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
