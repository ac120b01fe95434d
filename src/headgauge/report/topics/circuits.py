"""Writes the findings on the edges of a circuit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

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
    task_named,
)
from headgauge.results.circuits import SUFFICIENT_WITHIN, Circuit, Edge, Faithfulness
from headgauge.results.results import Sections
from headgauge.tasks import Task

Key = TypeVar("Key")
_INPUT_NAMES = {"q": "queries", "k": "keys", "v": "values"}
_N_NAMED_HEADS = 3
_N_STEPS_BACK = 4
_LARGE_SHARE = 0.2  # Of the gap between prompts and counterfactuals.


def unclear(circuit: Circuit) -> str:
    """Returns the warning for a model that does no better on prompts than on counterfactuals."""
    return (
        f"The model does not clearly do this task: it scores {number(circuit.baseline)} on the "
        f"prompts and {number(circuit.counterfactual)} on their counterfactuals, which should "
        "lack the cue to the answer. The prompts' lead has "
        f"{an_interval(circuit.gap_low, circuit.gap_high)}. There may be no circuit to find."
    )


def sentences(results: Sections) -> Iterator[str]:
    """Says how well the model does the task, and which edges carry it."""
    circuit = results.circuit
    if not circuit:
        return
    opening = [_scores(circuit, task_named(results.run.task))]
    if circuit.edges:
        opening.append("An edge is a path from one part of the model to a later part.")
    if circuit.faithfulness and circuit.is_clear:
        opening.append(_faithfulness(circuit, results.run.settings.get("eval_data") is not None))
        opening.extend(_opposing_edge_left_out(circuit))
    yield paragraph(opening)
    roles = _pattern_roles(circuit)
    chain = paragraph(_chain_of_heads(circuit.edges[: circuit.n_main_edges], roles))
    if chain:
        yield chain
    yield from _patched_edges(circuit)


def head_roles(circuit: Circuit) -> dict[str, str]:
    """Says where each head's edges do most or, unless that is the output, what its attention shows.

    All listed edges count, since a small circuit may lack the edge by which a head matters most.
    """
    damages: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for edge in circuit.edges:
        if _is_head(edge.source) and math.isfinite(edge.best):
            destination = _INPUT_NAMES[edge.input] if edge.input else edge.target
            damages[edge.source][destination] += edge.best
    by_pattern = _pattern_roles(circuit)
    roles = {}
    for head, by_destination in damages.items():
        destination, damage = max(by_destination.items(), key=lambda item: abs(item[1]))
        if destination == "output":
            roles[head] = "against answer" if damage < 0 else "writes answer"
        else:
            roles[head] = by_pattern.get(head, f"feeds {destination}")
    return roles


def _pattern_roles(circuit: Circuit) -> dict[str, str]:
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


def _opposing_edge_left_out(circuit: Circuit) -> Iterator[str]:
    """Names the largest edge against the task that the circuit lacks, which may flatter it."""
    threshold = -_LARGE_SHARE * abs(circuit.baseline - circuit.counterfactual)
    opposing = [edge for edge in circuit.edges[circuit.n_main_edges :] if edge.best < threshold]
    if opposing:
        largest = min(opposing, key=lambda edge: edge.best)
        yield (
            f"The circuit lacks the edge {_from_to(largest)}, which in the whole model works "
            "strongly against the answer."
        )


def _from_to(edge: Edge) -> str:
    source = "the embedding" if edge.source == "embed" else edge.source
    target = "the output" if edge.target == "output" else edge.target
    if edge.input:
        target = f"the {_INPUT_NAMES[edge.input]} of {target}"
    return f"from {source} to {target}"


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
    text = (
        "To patch an edge is to give it its value on the counterfactual. Of the "
        f"{count(len(patched), 'edge')} patched, the one {_from_to(largest)} has the largest "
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
