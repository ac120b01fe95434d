import numpy as np
import oracle
import pytest
import tiny
import torch
from probes.test_probes import Planted
from probes.test_work import TEXT, constant_twins
from torch.nn import functional

import headgauge as hg

ROWS = tiny.token_rows([30, 22, 30, 17, 26])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_passages_are_the_largest_damages_of_a_plain_hook(family):
    model = tiny.build(family)
    results = hg.explain(model, ["L1H2", "L0H0"], ROWS, examples=4, batch_size=2)
    found, without, by_hand = results.explanations["L1H2"], oracle.masked(model, ["L1H2"]), {}
    for example, ids in enumerate(ROWS):
        after, before = (
            functional.cross_entropy(m(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            for m in (without, model)
        )
        by_hand |= {(example, at): delta for at, delta in enumerate((after - before).tolist())}
    order = sorted(by_hand, key=by_hand.get)
    for passages, expected in ((found.examples, order[:-5:-1]), (found.hurts, order[:4])):
        assert [(one.example, one.position) for one in passages] == expected
        np.testing.assert_allclose(
            [one.delta for one in passages], [*map(by_hand.get, expected)], atol=1e-4
        )
    harm = [by_hand[at] for at in order if by_hand[at] > 0]
    assert found.concentration == pytest.approx(sum(harm[-2:]) / sum(harm), abs=1e-4)
    assert results.ablation.delta[1][2] == pytest.approx(np.mean([*by_hand.values()]), abs=1e-5)
    first = found.examples[0]
    assert first.target == str(int(ROWS[first.example][first.position + 1]))


def test_an_induction_head_draws_on_what_followed_the_earlier_copy():
    ids = torch.stack(
        [torch.randperm(40, generator=torch.Generator().manual_seed(i))[:12] for i in range(3)]
    )
    results = hg.explain(Planted(), "L1H0", ids.repeat(1, 2))
    for passage in results.explanations["L1H0"].examples:
        assert passage.source == passage.position - 11 and passage.promotes[0] == passage.target
    assert "draws on the token after an earlier copy" in repr(results)


def test_a_head_that_only_adds_a_constant_is_also_set_against_its_mean():
    class Resting(tiny.Attention):
        def forward(self, x):
            q, k, v = (
                w(x).unflatten(-1, (2, -1)).transpose(1, 2) for w in (self.wq, self.wk, self.wv)
            )
            bias = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)
            bias[:, 0] = 6
            z = functional.scaled_dot_product_attention(q, k, v, bias)
            return self.wo(z.transpose(1, 2).flatten(2))

    model = tiny.HomeMade((2,))
    model.blocks[0].attn = Resting(20, 2, 6)
    model = hg.attach(tiny.sharpen(model))
    zeroed, by_mean = (hg.explain(model, "L0H1", ROWS, mode=mode) for mode in ("zero", "mean"))
    beyond = zeroed.explanations["L0H1"].beyond_mean
    assert [p.delta for p in beyond] == [p.delta for p in by_mean.explanations["L0H1"].examples]
    assert zeroed.ablation.beyond_mean.delta[0][1] == pytest.approx(by_mean.ablation.delta[0][1])
    assert "With its mean in place" in repr(zeroed) and "mean in place" not in repr(by_mean)


def test_a_head_that_works_at_an_earlier_position_is_found_there():
    ids = torch.stack(
        [torch.randperm(40, generator=torch.Generator().manual_seed(i))[:12] for i in range(3)]
    )
    results = hg.explain(Planted(), "L0H1", ids.repeat(1, 2), examples=3)
    explanation = results.explanations["L0H1"]
    for passage in (*explanation.examples, *explanation.beyond_mean):
        # It marks the token after the earlier copy, which the induction head then looks for.
        assert passage.acts_at == passage.position - 11 == passage.source + 1
        assert abs(passage.delta_here) < passage.delta / 10
    assert len(explanation.beyond_mean) == 3 and not explanation.is_idle
    for sentence in ("The head acts 11 tokens earlier", "draws on the token just before"):
        assert sentence in repr(results)
    assert "loss of its work" in repr(results) and "constant" not in repr(results)


def test_a_head_that_does_no_work_has_no_habit_and_no_passage_by_its_mean():
    results = hg.explain(constant_twins(), "L1H0", TEXT)
    assert results.explanations["L1H0"].examples and not results.explanations["L1H0"].beyond_mean
    assert "constant output is about all of the damage" in repr(results)
    assert "Zeroing L1H0 costs" in repr(results) and "passages where" not in repr(results)


def test_an_effect_that_is_spread_over_positions_is_put_down_to_no_source():
    model = Planted()
    with torch.no_grad():  # L1H0 now averages what L0H1 wrote at all positions.
        model.layers[1].wq.weight.zero_()
        model.layers[1].wv.weight[:40] = torch.eye(176)[40:80]
    results = hg.explain(model, "L0H1", torch.full((2, 12), 7), examples=2)
    passages = results.explanations["L0H1"].examples
    assert [passage.is_spread for passage in passages] == [True, True]
    assert "No one position was found" in repr(results) and "draws on" not in repr(results)


def test_a_prompt_gets_the_heads_whole_pattern(folders, command):
    text = "the good of the bad"
    assert (
        command("explain", folders["gpt2"], "L1H2", "L0H1", "--prompt", text, "--out", "out")[0]
        == 0
    )
    prompt = hg.read_results("out").explanations["L1H2"].prompts[0]
    ids = torch.tensor([hg.attach(folders["gpt2"]).spec.tokenizer.encode(text)])
    eager = tiny.build("gpt2", attn_implementation="eager")(ids, output_attentions=True)
    assert prompt.rows == tuple(text.split())
    np.testing.assert_allclose(prompt.pattern, eager.attentions[1][0, 2].detach(), atol=1e-5)
    with pytest.raises(hg.HeadgaugeError, match="not both"):
        hg.explain(folders["gpt2"], "L0H0", ROWS, prompt=text)


@pytest.mark.parametrize(
    ("family", "head"),
    [
        *((family, "L1H1") for family in ("distilbert", "vit", "bert", "dinov2")),
        *(("t5", f"{stack}.L1H1") for stack in ("enc", "dec", "cross")),
        ("whisper", "cross.L0H0"),
    ],
)
def test_other_tasks_get_their_examples(family, head):
    model = hg.attach(tiny.build(family))
    results = hg.explain(model, head, oracle.examples_for(model))
    found = results.explanations[head]
    passages = [*found.examples, *found.hurts]
    assert (passages[0].picture is not None) == (family in ("vit", "dinov2"))
    assert passages[0].attention.sum() == pytest.approx(1, abs=1e-3)
    if family in ("distilbert", "vit"):
        mean = oracle.flat(results.ablation.delta)[5]
        assert sum(one.delta for one in passages) / found.n_scored == pytest.approx(mean, abs=1e-5)
    assert hg.read_results(results.save("out").parent).to_dict() == results.to_dict()
