from pathlib import Path

import numpy as np
import oracle
import pytest
import slot_model
import tiny
import torch
from torch import nn
from torch.nn import functional

import headgauge as hg
from headgauge.probes.builtin import ProbeMaker

V, P = 40, 56


class Planted(nn.Module):
    """One-hot streams. L0H1 looks one back, L1H0 is an induction head, and the others idle."""

    def __init__(self):
        super().__init__()
        self.tokens, width = nn.Embedding(V, V), 3 * V + P
        self.layers = nn.ModuleList(tiny.Attention(width, 2, P) for _ in range(2))
        token, previous, guess, place = torch.eye(width).split([V, V, V, P])
        first, second = self.layers
        with torch.no_grad():
            for weight in self.layers.parameters():
                weight.zero_()
            self.tokens.weight.copy_(torch.eye(V))
            first.wq.weight[P:], first.wk.weight[P:] = 60 * place, place.roll(1, 0)
            first.wv.weight[P : P + V], first.wo.weight[:, P : P + V] = token, previous.T
            second.wq.weight[:V], second.wk.weight[:V] = 60 * token, previous
            second.wv.weight[:V], second.wo.weight[:, :V] = token, guess.T
        self.max_seq_len = P

    def forward(self, ids):
        places = torch.eye(P)[: ids.shape[1]].expand(len(ids), -1, -1)
        x = torch.cat([functional.pad(self.tokens(ids), (0, 2 * V)), places], dim=2)
        for layer in self.layers:
            x = x + layer(x)
        return 9 * x[..., 2 * V : 3 * V]


def test_planted_heads_get_their_roles_with_evidence():
    results = hg.probe(Planted())
    assert results.roles.induction == ("L1H0",) and results.roles["previous_token"] == ("L0H1",)
    assert results.roles.duplicate_token == results.roles.sink == ()
    dup = results.probes["dup"]
    assert dup.baseline < 0.3 < 3 < results.probes["control"].baseline
    assert set(dup.top(2)) == {"L0H1", "L1H0"}
    work = hg.probe(Planted(), mode="mean").probes["dup"].delta[1][0]
    assert results.role_evidence["induction"].joint.delta == pytest.approx(work)
    others = [probe.delta[1][0] for name, probe in results.probes.items() if name != "dup"]
    assert dup.selectivity[1][0] == pytest.approx(dup.delta[1][0] - max(others))


def test_a_random_model_has_no_roles(folders):
    results = hg.probe(folders["gpt2"])
    assert list(results.probes) == ["dup", "control", "lookup", "count"]
    assert results.roles.induction == results.roles.previous_token == ()
    assert list(hg.probe(folders["bert"]).probes) == ["dup"]


def test_pattern_scores_equal_the_models_own_attention():
    model = tiny.build("llama", attn_implementation="eager")
    ids = ProbeMaker(hg.attach(model).spec, count=4, seed=0).repeats().ids
    pattern = model(ids, output_attentions=True).attentions[2][:, 5].detach()
    scores = hg.probe(model, "dup").patterns
    assert scores["induction"][2][5] == pytest.approx(
        float(pattern.diagonal(-23, 1, 2)[:, 1:-1].mean()), abs=1e-6
    )
    assert scores["sink"][2][5] == pytest.approx(float(pattern[:, 2:, 0].mean()), abs=1e-6)


def test_markers_share_one_sweep_and_an_absent_one_has_no_samples():
    model, ids = tiny.build("gpt2"), torch.stack(tiny.token_rows([12] * 4))
    ids[:, 3::4], calls = 4, []
    model.transformer.h[2].register_forward_hook(lambda *_: calls.append(1))
    hg.probe(model, data=ids, markers={"a": 4})
    for_one = len(calls)
    results = hg.probe(model, data=ids, markers={"a": 4, "absent": 3, "b": 9, "c": 10, "d": 11})
    assert 0 <= len(calls) - 2 * for_one <= 4  # Each new marker has its own leader checked.
    losses = [
        functional.cross_entropy(m(ids).logits[:, [3, 7]].mT, ids[:, [4, 8]]).item()
        for m in (oracle.masked(model, ["L1H2"]), model)
    ]
    assert results.probes["a"].delta[1][2] == pytest.approx(losses[0] - losses[1], abs=1e-5)
    assert results.probes["absent"].n_scored == 0 and "“absent” has no samples" in repr(results)
    masked = hg.probe(model, {"mine": {"input_ids": ids, "mask": ids == 4}}).probes["mine"]
    np.testing.assert_allclose(masked.delta, results.probes["a"].delta, atol=1e-5)


@pytest.mark.parametrize(
    ("template", "bos", "start"),
    [(None, "[BOS]", [1]), ("[BOS] $A", "[BOS]", [1]), (None, None, [])],
)
def test_a_prompt_gets_one_beginning_token_and_a_logit_difference(
    make_tokenizer, template, bos, start
):
    model, tokenizer = tiny.build("gpt2"), make_tokenizer(template, bos_token=bos)
    Path("task.csv").write_text("prompt,answer,distractor\nthe a,good,bad\n")
    the, a, good, bad = tokenizer.convert_tokens_to_ids(["the", "a", "good", "bad"])
    for options, ids in (({}, [*start, the, a]), ({"bos": False}, [the, a])):
        logits = model(torch.tensor([ids])).logits[0, -1]
        found = hg.probe(model, "task.csv", tokenizer=tokenizer, **options).probes["task"]
        assert found.baseline == pytest.approx((logits[good] - logits[bad]).item(), abs=1e-5)


def test_a_model_script_equals_zeroing_its_slots_by_a_hook():
    model = tiny.sharpen(slot_model.DeltaLM())
    torch.save({"model": model.state_dict(), "step": 77}, "slots.pt")
    results = hg.audit(slot_model.__file__, ckpt="slots.pt", batches=1, probe_batches=1, out="out")

    @torch.no_grad()
    def damage(marker, **settings):
        x, y = slot_model.ShardLoader("", "val", 32, 64, **settings).next_batch("cpu")
        scored = x == marker if marker else x >= 0
        intact = functional.cross_entropy(model(x)[scored], y[scored])
        keep = (torch.arange(96) // 24 != 2).float()
        with model.atts[0].register_forward_hook(lambda _, __, slot: slot * keep):
            return float(functional.cross_entropy(model(x)[scored], y[scored]) - intact)

    assert results.ablation.delta[0][2] == pytest.approx(damage(None), abs=1e-4)
    on_dup = damage(slot_model._PROBE_TOK["dup"], insert_p=0.05, seed=999)
    assert (
        results.probes["dup"].delta[0][2] == pytest.approx(on_dup, abs=1e-4) and abs(on_dup) > 1e-2
    )
    assert {"gauge", "patterns"} <= results.skipped.keys() and results.geometry.value_overlap
    assert "step 77" in Path("out/report.html").read_text()


def test_a_script_without_a_checkpoint_under_smoke(monkeypatch, command):
    monkeypatch.setenv("SMOKE", "1")
    status, out, _ = command(
        "audit", slot_model.__file__, "--batches", 1, "--probe-batches", 1, "--out", "o"
    )
    assert status == 0 and "layer 1" in out
    for text in (
        out,
        *(Path("o", name).read_text() for name in ("report.html", "results.json", "heads.csv")),
    ):
        assert "weights are random" in " ".join(text.split())
    status, _, error = command("ablate", slot_model.__file__, "--mode", "mean")
    assert status == 2 and "only `intervene`" in error


def test_a_script_that_lacks_something_names_it():
    Path("script.py").write_text(Path(slot_model.__file__).read_text().replace("amp_ctx", "other"))
    with pytest.raises(hg.HeadgaugeError, match="lacks amp_ctx"):
        hg.audit("script.py")
