"""Gathers what the page's script needs to draw a circuit."""

import math
from typing import Any

from headgauge.heads import head_name
from headgauge.report.topics.circuits import head_roles, recovery
from headgauge.report.topics.traced_heads import largest_patches
from headgauge.report.words import decimals, number, quoted
from headgauge.results.circuits import Circuit, Edge
from headgauge.results.results import Sections

_UNCLEAR = "The model does not clearly do this task, so there is no share to recover."
_SIZES_IF_NOT_JUDGED = (25, 50, 100, 200)


def circuit_data(results: Sections) -> dict[str, Any]:
    """Returns the edges in order, the sizes that can be drawn, and the labels of the heads."""
    circuit = results.circuit
    if not circuit:
        return {"edges": [], "sizes": [], "firstSize": 0}
    sizes = _sizes(circuit)
    return {
        "edges": [_edge_data(edge) for edge in circuit.edges],
        "sizes": sizes,
        "firstSize": circuit.n_main_edges if circuit.faithfulness else sizes[0][0],
        "gap": abs(circuit.baseline - circuit.counterfactual),
        "roles": head_roles(circuit),
        "positions": _positions(results, circuit),
    }


def _sizes(circuit: Circuit) -> list[tuple[int, str]]:
    """Returns the stops of the slider: a number of edges, and what that circuit recovers."""
    if not circuit.faithfulness:
        sizes = {min(size, len(circuit.edges)) for size in _SIZES_IF_NOT_JUDGED}
        return [(size, "What it recovers was not measured.") for size in sorted(sizes)]
    return [
        (point.n_edges, f"Alone, it {recovery(circuit, point)}" if circuit.is_clear else _UNCLEAR)
        for point in circuit.faithfulness
    ]


def _edge_data(edge: Edge) -> list[Any]:
    """Returns an edge as a list, since keys would be repeated for thousands of edges."""
    is_exact = edge.delta is not None
    text = number(edge.best, decimals(edge.low, edge.high))
    damage = edge.best if math.isfinite(edge.best) else 0
    return [edge.source, edge.target, edge.input, damage, is_exact, text]


def _positions(results: Sections, circuit: Circuit) -> dict[str, str]:
    """Names for each head the position at which patching it does most, and a token there."""
    labels = {}
    for patch in largest_patches(circuit):
        head = head_name(results.layers, patch.head)
        token = (circuit.patched_tokens or {}).get(head, "")
        # Where rows align, all heads can be shown on one prompt.
        if circuit.rows_align and patch.position < len(circuit.tokens):
            token = circuit.tokens[patch.position]
        labels[head] = f"{patch.position} {quoted(token.strip())}" if token else str(patch.position)
    return labels
