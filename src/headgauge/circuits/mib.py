"""Writes a ranking of edges as the MIB benchmark and the EAP-IG library read it."""

import json

from headgauge.circuits.paths import EdgeOrder
from headgauge.engine.variants.graph import EMBED, OUTPUT, Graph
from headgauge.errors import Unsupported

FILE_NAME = "circuit-mib.json"


def to_mib(graph: Graph, order: EdgeOrder, n_in_circuit: int) -> str:
    """Returns all edges as JSON, with the first `n_in_circuit` of `order` marked as the circuit.

    An edge's score counts the edges that do not come before it. So the scores give our order,
    whether or not the reader takes their absolute values.
    """
    names = _node_names(graph)
    nodes = {name: {"in_graph": False} for name in names.values()}
    edges = {}
    for rank, index in enumerate(order.tolist()):
        source, target = graph.ends(index)
        name = f"{names[source]}->{names[target.name]}"
        name += f"<{target.input}>" if target.input else ""
        edges[name] = {"score": float(len(order) - rank), "in_graph": rank < n_in_circuit}
        if rank < n_in_circuit:
            nodes[names[source]] = nodes[names[target.name]] = {"in_graph": True}
    config = {
        "n_layers": len(graph.blocks),
        "n_heads": max(step.site.layer.n_heads for step in graph.steps if step.site),
        "parallel_attn_mlp": any(step.parallel for step in graph.steps),
        "d_model": graph.blocks[0].width,
    }
    return json.dumps({"written_by": "headgauge", "cfg": config, "nodes": nodes, "edges": edges})


def _node_names(graph: Graph) -> dict[str, str]:
    """Returns the reader's name for each of our sources, and for the output."""
    names = {EMBED: "input"}
    for layer, block in enumerate(graph.blocks):
        for place, step in enumerate(block.steps):
            if step.site and place == 0:
                heads = [f"a{layer}.h{head}" for head in step.site.heads]
                names |= zip(step.sources, heads, strict=True)
            elif step.name.endswith("MLP"):
                names[step.name] = f"m{layer}"
            else:
                raise Unsupported(
                    f"Its format knows only blocks of attention and an MLP, and not {step.name}."
                )
    return names | {OUTPUT: "logits"}
