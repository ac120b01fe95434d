"""What the findings and the drawing say of a circuit whose edges are written out."""

from dataclasses import replace

import pytest
import tiny
from circuits.test_trace import task

import headgauge as hg
from headgauge.report.topics.circuits import head_roles
from headgauge.results.circuits import Edge, Faithfulness

EDGES = [
    ("embed", "L0H0", "v", 1.0),
    ("L0H0", "L1H1", "k", 0.8),
    ("L1H1", "L2H2", "q", 0.7),
    ("L1H1", "output", None, 0.1),
    ("L2H2", "output", None, 2.0),
    ("L1H3", "L2H2", "v", 0.1),
    ("L1H3", "output", None, -1.5),
]


@pytest.fixture
def with_first(make_tokenizer):
    """Returns the results of a trace in which the first so many of `EDGES` suffice."""
    options = {"tokenizer": make_tokenizer(), "steps": 0, "edges": 0, "positions": False}
    results = hg.trace(tiny.build("gpt2"), task(), **options)

    def made(n_edges):
        circuit = replace(
            results.circuit,
            edges=tuple(Edge(source=s, target=t, input=i, estimate=e) for s, t, i, e in EDGES),
            faithfulness=(Faithfulness(n_edges=n_edges, recovered=1.0, low=0.9, high=1.1, kl=0.1),),
            roles={"L0H0": "previous_token", "L1H3": "induction"},
            baseline=2.0,
            counterfactual=0.0,
            gap_low=1.0,
        )
        return replace(results, circuit=circuit)

    return made


def test_a_heads_role_does_not_depend_on_which_of_its_edges_the_circuit_has(with_first):
    assert head_roles(with_first(6).circuit) == {
        "L0H0": "previous token",
        "L1H1": "feeds queries",
        "L2H2": "writes answer",
        "L1H3": "against answer",
    }


def test_a_large_opposing_edge_that_is_left_out_is_named(with_first):
    words = "lacks the edge from L1H3 to the output"
    assert words in " ".join(repr(with_first(6)).split())
    assert "lacks the edge" not in " ".join(repr(with_first(7)).split())
