"""The learned order of the edges, its circuits, and the file that other tools read."""

import itertools
import json
import re
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from circuits import by_hand
from circuits.test_trace import task

import headgauge as hg
from headgauge.circuits.paths import connected_order
from headgauge.engine.variants.edges import CircuitPatch, SourceRecorder
from headgauge.engine.variants.graph import Graph
from headgauge.models.layout.residual import find_stream
from headgauge.results.circuits import Circuit, Faithfulness

PLANTED = {
    ("embed", "L0H1", "v"),
    ("L0H1", "L1MLP", None),
    ("L1MLP", "L2H3", "v"),
    ("L2H3", "output", None),
}


def as_tuples(edges):
    return [(edge.source, edge.target, edge.input) for edge in edges]


def graph_of(model):
    with model.evaluating():
        return Graph(find_stream(model, model.example))


def lies_on_whole_paths(edges):
    def reached(start, links):
        parts = {start}
        for _ in links:
            parts |= {after for before, after in links if before in parts}
        return parts

    fed = reached("embed", [(source, target) for source, target, _ in edges])
    heard = reached("output", [(target, source) for source, target, _ in edges])
    return all(source in fed and target in heard for source, target, _ in edges)


@torch.no_grad()
def planted_gpt2():
    """A GPT-2 in which four parts hand a signal on, each in a part of the stream of its own.

    All other weights are random and weak, so every other edge carries a little too.
    """
    module = tiny.build("gpt2", tie_word_embeddings=False)
    body, width = module.transformer, module.config.n_embd
    d_head, lane = width // module.config.n_head, width // 5
    generator = torch.Generator().manual_seed(0)

    def into_lane(number, n_rows):
        """A random matrix whose rows lie in one lane, and sum to zero as a norm's output does."""
        weight = torch.zeros(n_rows, width)
        own = torch.randn(n_rows, lane, generator=generator)
        weight[:, number * lane : (number + 1) * lane] = own - own.mean(1, keepdim=True)
        return weight / lane**0.5

    for name, weight in module.named_parameters():
        weight.copy_(torch.ones(()) if re.search(r"ln_.*weight", name) else 0.01 * weight)
    body.wte.weight += into_lane(0, len(body.wte.weight))
    body.wpe.weight += 3 * into_lane(4, 1)  # It keeps every norm's scale nearly constant.
    for layer, head, number in ((0, 1, 0), (2, 3, 2)):
        attention, own = body.h[layer].attn, slice(head * d_head, (head + 1) * d_head)
        attention.c_attn.weight[:, 2 * width :][:, own] += into_lane(number, d_head).T
        attention.c_proj.weight[own] += 0.3 * into_lane(number + 1, d_head)
    mlp = body.h[1].mlp
    mlp.c_fc.weight += into_lane(1, mlp.c_fc.nf).T
    mlp.c_proj.weight += 0.2 * into_lane(2, mlp.c_fc.nf)
    module.lm_head.weight += 3 * into_lane(3, len(module.lm_head.weight))
    return module


@pytest.mark.parametrize("seed", [0, 1])
def test_a_planted_circuit_comes_first_and_does_what_dense_algebra_says(seed, make_tokenizer):
    module, tokenizer = planted_gpt2(), make_tokenizer()
    good, bad = tokenizer.convert_tokens_to_ids(["good", "bad"])

    def ids(text):
        return torch.tensor([[1, *tokenizer.encode(text)]])

    @torch.no_grad()
    def lead(text):
        return float(module(ids(text)).logits[0, -1, [bad, good]].diff())

    def better_text_as_prompt(row):
        worse, better = sorted((row["prompt"], row["counterfactual"]), key=lead)
        return row | {"prompt": better, "counterfactual": worse}

    ranking, held_out = ([*map(better_text_as_prompt, task(n, n))] for n in (12, 6))
    options = {"eval_data": held_out, "edges": 0, "positions": False, "seed": seed}
    circuit = hg.trace(module, ranking, tokenizer=tokenizer, **options).circuit
    ranked = as_tuples(circuit.edges)
    assert set(ranked[:4]) == PLANTED and circuit.ranked_by == "learned"
    assert circuit.n_sufficient <= 10 and circuit.by_position is None

    @torch.no_grad()
    def log_probabilities(kept):
        in_circuit = partial(by_hand.gpt2_circuit, module, circuit=set(kept))
        rows = [in_circuit(ids(row["prompt"]), ids(row["counterfactual"])) for row in held_out]
        return torch.stack([logits[0, -1] for logits in rows]).double().log_softmax(1)

    intact, empty = log_probabilities(ranked), log_probabilities([])

    def gain(log_p):
        return float(((log_p - empty)[:, good] - (log_p - empty)[:, bad]).sum())

    def kl(log_p):
        return float((intact.exp() * (intact - log_p)).sum(1).mean())

    assert circuit.counterfactual_kl == pytest.approx(kl(empty), rel=1e-3)
    for point in circuit.faithfulness[:4]:
        log_p = log_probabilities(ranked[: point.n_edges])
        assert point.recovered == pytest.approx(gain(log_p) / gain(intact), abs=1e-3)
        assert point.kl == pytest.approx(kl(log_p), abs=1e-5, rel=1e-2)


def test_learning_comes_closer_to_the_model_than_the_estimates_order(make_tokenizer):
    model = hg.attach(tiny.build("gpt2"), tokenizer=make_tokenizer())
    traced = partial(hg.trace, model, task(24), eval_data=task(16, 1), edges=0, positions=False)
    plain, learned = traced(steps=0).circuit, traced(steps=160).circuit
    sizes = [abs(edge.estimate) for edge in plain.edges]
    assert sizes == sorted(sizes, reverse=True) and plain.ranked_by == "integrated gradients"
    assert sum(p.kl for p in learned.faithfulness) < 0.9 * sum(p.kl for p in plain.faithfulness)
    for point in learned.faithfulness:
        assert lies_on_whole_paths(as_tuples(learned.edges[: point.n_edges]))


@pytest.mark.parametrize("family", ["gpt2", "gptj"])
def test_any_scores_give_circuits_of_whole_paths(family):
    graph, sizes = graph_of(hg.attach(tiny.build(family))), (5, 10, 25, 50, 200)
    for seed in range(20):
        scores = torch.randn(graph.edges.shape, generator=torch.Generator().manual_seed(seed))
        order = connected_order(graph, scores.round() if seed % 2 else scores, sizes).tolist()
        assert sorted(order) == graph.edges.flatten().nonzero()[:, 0].tolist()
        edges = [(source, *target[:2]) for source, target in map(graph.ends, order)]
        assert all(lies_on_whole_paths(edges[:size]) for size in sizes)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_parts_outside_a_circuit_are_skipped_without_changing_output_or_gradient(family):
    model = hg.attach(tiny.build(family))
    graph = graph_of(model)
    own, other = ({"input_ids": torch.stack(tiny.token_rows([7] * 2, seed))} for seed in (0, 1))
    scores = torch.randn(graph.edges.shape, generator=torch.Generator().manual_seed(0))
    circuit = connected_order(graph, scores, [12])[:12]
    kept = torch.zeros(scores.numel()).index_fill(0, circuit, 1).view_as(scores)
    donor = SourceRecorder(graph)

    def output_and_gradient(shares):
        with torch.enable_grad(), CircuitPatch(graph, shares, donor).applied(model, 2):
            output = model.module(**own, use_cache=False).logits
            return output, torch.autograd.grad(output[..., 5].sum(), shares)[0]

    with model.evaluating():
        with donor.applied(model, 2):
            model.run(other)
        # A share too small to matter makes every part run.
        sparse, dense = (
            output_and_gradient((kept + share * graph.edges).requires_grad_())
            for share in (0, 1e-20)
        )
    torch.testing.assert_close(sparse, dense, atol=1e-3, rtol=1e-3)
    assert (sparse[1] * (1 - kept)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("recovered", "n_sufficient", "shown"),
    [((0.1, 1.5, 0.85, 1.0), 30, 30), ((0.1, 0.7, 1.4, float("nan")), None, 20)],
)
def test_to_overshoot_is_to_miss(recovered, n_sufficient, shown):
    curve = tuple(
        Faithfulness(n_edges=10 * (place + 1), recovered=share, low=share, high=share)
        for place, share in enumerate(recovered)
    )
    figures = dict.fromkeys(("baseline", "counterfactual", "gap_low", "gap_high"), 0.0)
    circuit = Circuit(
        metric=None, n_examples=2, n_held_out=2, tokens=(), faithfulness=curve, **figures
    )
    assert (circuit.n_sufficient, circuit.n_main_edges) == (n_sufficient, shown)


@pytest.mark.parametrize(("family", "parallel"), [("gpt2", False), ("gptj", True)])
def test_the_file_for_mib_holds_every_edge_that_its_reader_expects(
    family, parallel, make_tokenizer
):
    options = {"tokenizer": make_tokenizer(), "steps": 3, "edges": 0, "positions": False}
    for _ in range(2):  # The second run may replace the first one's file.
        circuit = hg.trace(tiny.build(family), task(), out="out", **options).circuit
    stored = json.loads(Path("out/circuit-mib.json").read_text())
    config = {"n_layers": 3, "n_heads": 4, "parallel_attn_mlp": parallel, "d_model": 32}
    assert stored["cfg"] == config
    nodes, expected = ["input"], set()
    for layer in range(3):
        heads = [f"a{layer}.h{head}" for head in range(4)]
        expected |= {f"{a}->{b}<{x}>" for a, b, x in itertools.product(nodes, heads, "qkv")}
        expected |= {f"{node}->m{layer}" for node in (nodes if parallel else nodes + heads)}
        nodes += [*heads, f"m{layer}"]
    expected |= {f"{node}->logits" for node in nodes}
    assert set(stored["edges"]) == expected and set(stored["nodes"]) == {*nodes, "logits"}

    def renamed(source, target, role):
        name = f"{source}->{target}" + (f"<{role}>" if role else "")
        name = re.sub(r"L(\d)MLP", r"m\1", re.sub(r"L(\d)H(\d)", r"a\1.h\2", name))
        return name.replace("embed", "input").replace("output", "logits")

    by_score = sorted(stored["edges"], key=lambda name: -abs(stored["edges"][name]["score"]))
    assert by_score == [renamed(*edge) for edge in as_tuples(circuit.edges)]
    in_graph = [name for name in by_score if stored["edges"][name]["in_graph"]]
    assert in_graph == by_score[: circuit.n_main_edges]


def test_a_users_file_of_that_name_is_not_replaced(folders):
    Path("out").mkdir()
    Path("out/circuit-mib.json").write_text('{"cfg": {}}')
    with pytest.raises(hg.HeadgaugeError, match=r"would overwrite .*circuit-mib"):
        hg.trace(folders["gpt2"], task(), out="out")
