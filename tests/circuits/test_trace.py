"""`trace` as users call it."""

import json
import re
from functools import partial

import numpy as np
import oracle
import pytest
import tiny
import torch
from circuits import by_hand
from scipy import stats

import headgauge as hg
from headgauge.circuits import position_patches, positions
from headgauge.data.sampling import set_apart

trace = partial(hg.trace, steps=4)
WORDS = ["the", "a", "of", "and", "to", "it", "in", "is", "that", "he", "was", "for"]


def task(n_rows=8, seed=0):
    """Rows of different lengths, whose counterfactuals differ from the second word on."""
    random, rows = np.random.default_rng(seed), []
    for i in range(n_rows):
        own, other = (" ".join(random.choice(WORDS, 3 + i % 3)) for _ in range(2))
        rows.append(
            {
                "prompt": f"the {own}",
                "counterfactual": f"the {other}",
                "answer": "good",
                "distractor": "bad",
            }
        )
    return rows


HELD_OUT = [task()[i] for i in set_apart([range(8)], 4, seed=0)]
RANKING = [row for row in task() if row not in HELD_OUT]


@pytest.fixture
def lead(make_tokenizer):
    """The mean logit difference over the ranking rows, by a function of both rows' ids."""
    tokenizer = make_tokenizer()
    good, bad = tokenizer.convert_tokens_to_ids(["good", "bad"])

    @torch.no_grad()
    def mean(logits, rows=None):
        def ids(text):
            return torch.tensor([[1, *tokenizer.encode(text)]])

        each = [logits(ids(r["prompt"]), ids(r["counterfactual"]))[0, -1] for r in rows or RANKING]
        return float(np.mean([own[good] - own[bad] for own in each]))

    return mean


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "phi"])
def test_every_part_equals_plain_hooks(family, make_tokenizer, lead):
    module = tiny.build(family)
    model, before = hg.attach(module, tokenizer=make_tokenizer()), oracle.state_of(module)
    found = trace(model, task(), edges=1000).circuit
    assert oracle.state_of(module) == before
    baseline = lead(lambda ids, _: module(ids).logits)
    assert found.baseline == pytest.approx(baseline, abs=1e-5)
    assert found.counterfactual == pytest.approx(lead(lambda _, ids: module(ids).logits), abs=1e-5)
    assert np.sum(found.direct) + sum(found.direct_other.values()) == pytest.approx(
        baseline, abs=1e-4
    )

    def one_edge(ids, other):
        shift = by_hand.written(model, 0, 2, other) - by_hand.written(model, 0, 2, ids)
        return by_hand.with_edge(model, ids, shift, 2, 1, "v")

    edge = next(e for e in found.edges if (e.source, e.target, e.input) == ("L0H2", "L2H1", "v"))
    assert edge.delta == pytest.approx(baseline - lead(one_edge), abs=1e-4)
    assert edge.low < edge.delta < edge.high

    def one_position(ids, other):
        donor = hg.record(model, other, heads="L1H2")["L1H2"].z
        at = (torch.arange(ids.shape[1]) == 4)[:, None]
        with hg.edit(model, {"L1H2": lambda z: donor.where(at, z)}):
            return module(ids).logits

    assert found.by_position[1][2][4] == pytest.approx(baseline - lead(one_position), abs=1e-4)
    by_row = [
        lead(lambda ids, _: module(ids).logits, [row]) - lead(one_position, [row])
        for row in RANKING
    ]
    interval = stats.ttest_1samp(by_row, 0).confidence_interval()
    ends = found.by_position_low[1][2][4], found.by_position_high[1][2][4]
    assert ends == pytest.approx(tuple(interval), abs=1e-3)
    assert not found.by_position[1][:, :2].any() and abs(found.by_position[1][2][4]) > 1e-3
    assert found.faithfulness[-1].n_edges == found.total_edges == len(found.edges)
    assert found.faithfulness[-1].recovered == pytest.approx(1)
    exact, estimates = zip(*((edge.delta, edge.estimate) for edge in found.edges), strict=True)
    assert np.corrcoef(exact, estimates)[0, 1] > 0.4


def test_a_direct_share_holds_the_final_norms_scale(make_tokenizer, lead):
    module = tiny.build("gpt2")
    model, norm, seen = hg.attach(module, tokenizer=make_tokenizer()), module.transformer.ln_f, []

    def straight(ids, _):
        with norm.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            own = by_hand.written(model, 1, 3, ids)
        scale = (seen[-1].var(-1, keepdim=True, correction=0) + norm.eps).sqrt()
        return module.lm_head((own - own.mean(-1, keepdim=True)) / scale * norm.weight)

    found = trace(model, task(), edges=0).circuit
    assert found.direct[1][3] == pytest.approx(lead(straight), abs=1e-5)
    assert list(found.direct_other) == ["embed", "L0MLP", "L1MLP", "L2MLP", "biases"]


def test_estimates_are_exact_where_the_model_is_linear(make_tokenizer):
    class Linear(tiny.HomeMade):
        def forward(self, ids):
            return self.readout(self.blocks[0](self.tokens(ids)))

    results = trace(tiny.sharpen(Linear((3,))), task(), tokenizer=make_tokenizer())
    last = [edge for edge in results.circuit.edges if edge.target == "output"]
    assert len(last) == 5
    np.testing.assert_allclose([e.estimate for e in last], [e.delta for e in last], atol=1e-5)


def test_patches_that_the_gradient_foretells_are_close_and_counted(make_tokenizer, monkeypatch):
    model = hg.attach(tiny.build("gpt2", num_hidden_layers=4), tokenizer=make_tokenizer())
    for layer in range(4):
        weights = model.weights(layer)
        weights.W_O[1:] *= 1e-4
        model.set_weights(layer, weights)
    exact = trace(model, task(20), edges=0).circuit
    monkeypatch.setattr(positions, "_MUCH_WORK", 0)
    monkeypatch.setattr(positions, "_N_SMALL_SAMPLED", 10)
    helped = trace(model, task(20), edges=0)
    found, gap = helped.circuit, abs(exact.baseline - exact.counterfactual)
    assert np.min(exact.by_position_n_exact) == 10 and np.min(found.by_position_n_exact) == 0
    np.testing.assert_allclose(found.by_position, exact.by_position, atol=0.01 * gap)
    assert (np.array(found.by_position_low) <= exact.by_position).all()
    assert (np.array(found.by_position_high) >= exact.by_position).all()
    assert "not run on every row" in repr(helped)

    # A gradient that misses what the patches do is found out, and then every patch is run.
    monkeypatch.setattr(position_patches, "_first_order", lambda *_: {})
    misled = trace(model, task(20), edges=0).circuit
    assert np.min(misled.by_position_n_exact) >= 4


def test_a_partial_circuit_equals_a_forward_pass_written_out(make_tokenizer, lead):
    module, held_out = tiny.build("gpt2"), HELD_OUT
    circuit = trace(module, task(), edges=0, tokenizer=make_tokenizer()).circuit
    ranked = [(edge.source, edge.target, edge.input) for edge in circuit.edges]
    on_prompts = lead(lambda ids, _: module(ids).logits, held_out)
    on_counterfactuals = lead(lambda _, ids: module(ids).logits, held_out)
    *partial_circuits, whole = circuit.faithfulness
    assert [point.n_edges for point in partial_circuits] == [5, 10, 25, 50, 75, 100, 150, 200]
    assert whole.n_edges == 262
    for point in partial_circuits:
        logits = partial(by_hand.gpt2_circuit, module, circuit=set(ranked[: point.n_edges]))
        in_circuit = lead(logits, held_out)
        reported = on_counterfactuals + point.recovered * (on_prompts - on_counterfactuals)
        assert reported == pytest.approx(in_circuit, abs=5e-5)
        assert min(abs(in_circuit - on_prompts), abs(in_circuit - on_counterfactuals)) > 5e-4


def test_faithfulness_is_judged_on_rows_that_ranked_nothing(make_tokenizer):
    model, rows = hg.attach(tiny.build("gpt2"), tokenizer=make_tokenizer()), task()
    halved = trace(model, rows, edges=2).circuit
    apart = trace(model, RANKING, eval_data=HELD_OUT, edges=2).circuit
    others = trace(model, RANKING, eval_data=task(4, seed=1), edges=2).circuit
    curves = [[point.recovered for point in one.faithfulness] for one in (halved, apart, others)]
    np.testing.assert_allclose(curves[0], curves[1], atol=1e-4)
    assert [e.estimate for e in others.edges] == [e.estimate for e in apart.edges]
    assert abs(curves[2][0] - curves[0][0]) > 1e-3


@pytest.mark.parametrize("metric", ["loss", "kl", "accuracy", lambda out, _: out[..., 5]])
def test_any_metric_serves(metric, make_tokenizer):
    with torch.inference_mode(metric == "loss"):
        with torch.inference_mode(False):
            module = tiny.build("gpt2", num_hidden_layers=1)
        results = trace(module, task(), metric=metric, tokenizer=make_tokenizer())
    assert any(edge.estimate for edge in results.circuit.edges) and "direct" in results.skipped
    assert (results.circuit.estimated_by == "logit_diff") == (metric == "accuracy")


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_where_edges_are_refused_the_rest_runs(family, folders):
    results = trace(folders[family], task(4))
    assert not results.circuit.edges and "residual stream" in results.skipped["edges"]
    assert np.abs(results.circuit.by_position[0]).max() > 1e-4
    results.save("out")


def test_what_is_no_task_is_said_first(folders, capsys):
    rows = task()
    rows[2]["counterfactual"] += " and"
    with pytest.raises(hg.HeadgaugeError, match=r"3\b.* 7 tokens .* 8; .*\|and'"):
        trace(folders["gpt2"], rows)
    with pytest.raises(hg.HeadgaugeError, match="no counterfactual"):
        trace(folders["gpt2"], ["the a of", "the and"])
    with pytest.raises(hg.HeadgaugeError, match="same as its prompt"):
        trace(folders["gpt2"], [row | {"counterfactual": row["prompt"]} for row in rows])
    with pytest.raises(hg.HeadgaugeError, match="knows English names"):
        trace(folders["gpt2"])
    swapped = {"prompt": rows[0]["counterfactual"], "counterfactual": rows[0]["prompt"]}
    results = trace(folders["gpt2"], [rows[0], rows[0] | swapped] * 2, edges=1, progress=True)
    assert "does not clearly do this task" in capsys.readouterr().err.replace("\n", "")
    assert repr(results).splitlines()[1].startswith("The model does not clearly")


def test_the_command_needs_no_file(command, speaker):
    status, out, _ = command("trace", speaker, "--edges", 3, "--steps", 2, "--json", "--out", "out")
    results = json.loads(out)
    first, later = results["circuit"]["edges"][0], results["circuit"]["edges"][3]
    assert status == 0 and first["low"] <= first["delta"] and later["delta"] is None
    assert any(edge["input"] is None for edge in results["circuit"]["edges"])
    assert hg.read_results("out").to_dict() == results and len(results["prompts"]) == 64


@pytest.mark.parametrize("kind", ["pruned", "adapted", "16 bits", "edited"])
def test_models_that_were_changed_are_traced_as_they_are(kind, make_tokenizer):
    model, edits = tiny.build("llama" if kind == "adapted" else "gpt2"), {"L1H1": 1}
    if kind == "pruned":
        model = hg.prune(model, heads="L0H1,L1H0,L1H1,L1H2,L1H3", refit=False)[0]
        edits = {"L0H0": 1}
    elif kind == "adapted":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    model = model.bfloat16() if kind == "16 bits" else model
    with hg.edit(model, {"L1H1": -2} if kind == "edited" else edits):
        results = trace(model, task(4), edges=2, tokenizer=make_tokenizer())
    found, near = results.circuit, 0.1 if kind == "16 bits" else 1e-4
    total = np.nansum(found.direct) + sum(found.direct_other.values())
    assert total == pytest.approx(found.baseline, abs=near) and not results.skipped
    assert hg.read_results(results.save("out").parent).to_dict() == results.to_dict()


def test_heads_that_give_little_of_the_lead_are_not_said_to_give_most(make_tokenizer):
    module = tiny.build("gpt2")
    for block in module.transformer.h:
        block.attn.c_proj.weight.data *= 0.01
    swapped = [row | {"answer": "bad", "distractor": "good"} for row in task()]
    traces = [trace(module, rows, tokenizer=make_tokenizer()) for rows in (task(), swapped)]
    results = max(traces, key=lambda results: results.circuit.baseline)
    assert np.abs(results.circuit.direct).sum() < results.circuit.baseline / 2
    assert not re.search(r"most of the answer's lead comes from L\dH", repr(results))


def test_a_patch_is_named_after_a_token_of_a_row_in_which_it_acts(make_tokenizer):
    short = task()[0] | {"prompt": "the a of", "counterfactual": "the a to"}
    long = short | {"prompt": "it in is that he was", "counterfactual": "it in is that he for"}
    model = hg.attach(tiny.build("gpt2"), tokenizer=make_tokenizer())
    results = trace(model, [short] * 3 + [long], eval_data=task(3), edges=0)
    assert {token.strip() for token in results.circuit.patched_tokens.values()} <= {"of", "was"}
    assert not re.search("['“] ?is['”]", repr(results))
