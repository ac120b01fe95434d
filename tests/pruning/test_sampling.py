"""Text that a model samples itself, and the warning about narrow calibration."""

import math

import numpy as np
import pytest
import tiny
import torch
from scipy.stats import chisquare

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.engine.running import generating
from headgauge.pruning.calibrating import sampling


def sampled(model, **options):
    data = sampling.sample_text(model, DataOptions(seq_len=12, **options), 8 * 12, 12)
    return data.batch(range(data.size))


def test_tokens_are_drawn_with_their_chances():
    logits = torch.full((600,), -torch.inf)
    tokens, chances = [3, 200, 256, 511, 599], np.array([0.4, 0.05, 0.25, 0.2, 0.1])
    logits[tokens] = torch.tensor(chances).float().log()
    drawn = sampling.draw(logits.expand(4000, -1), [np.random.default_rng(0)] * 4000)
    assert chisquare(drawn.bincount()[tokens], 4000 * chances).pvalue > 0.01


@pytest.mark.parametrize("family", ["gpt2", "mistral", "bloom", "qwen3_next"])
def test_samples_depend_on_the_seed_and_not_on_batches_or_the_cache(family, monkeypatch):
    model = hg.attach(tiny.build(family))
    assert generating.can_generate(model)
    model.module.generation_config.update(repetition_penalty=9.0, eos_token_id=[*range(30)])
    ids = sampled(model).inputs["input_ids"]
    assert torch.equal(sampled(model, batch_size=3, batches=2).inputs["input_ids"], ids[:6])
    assert not torch.equal(sampled(model, seed=1).inputs["input_ids"], ids)
    monkeypatch.setattr(generating, "can_generate", lambda _: False)
    assert torch.equal(sampled(model).inputs["input_ids"], ids)
    assert model.module.generation_config.repetition_penalty == 9


def test_openings_vary_and_are_not_scored(make_tokenizer):
    tokenizer = make_tokenizer("[BOS] $A")
    tokenizer.chat_template = "[BOS] good : {{ messages[0].content }} bad"
    batch = sampled(hg.attach(tiny.build("llama"), tokenizer=tokenizer))
    ids = batch.inputs["input_ids"]
    assert (ids[:, 0] == 1).all() and tokenizer.decode(ids[1, 1:3]).split() == ["good", ":"]
    assert batch.scored.long().argmax(1).tolist() == [0, 2, 1, 1] * 2
    assert len({*ids[[2, 3, 6, 7], 1].tolist()}) > 2


def test_without_data_a_model_of_ones_own_samples_and_the_rise_in_loss_is_its_kl():
    model, size = tiny.uneven(), {"batches": 2, "batch_size": 40, "seq_len": 16}
    loss, kl = (
        hg.prune(model, heads="L0H0,L1H1,L2H0", metric=metric, **size)[1] for metric in (None, "kl")
    )
    assert "sampled: 80 examples, 1,280 tokens" in loss.run.data.description
    assert loss.pruning.loss_increase_low < kl.pruning.after.loss < loss.pruning.loss_increase_high
    assert loss.pruning.own_text is None


def test_narrow_data_brings_a_warning_and_broad_data_none():
    model, generator = tiny.build("gpt2"), torch.Generator().manual_seed(0)
    narrow = torch.randint(5, 7, (40, 24), generator=generator)
    options = DataOptions(seq_len=24, seed=9)
    broad = sampling.sample_text(hg.attach(model), options, 40 * 24, 24).batch(range(40))
    for data, warns in ((narrow, True), (broad.inputs["input_ids"], False)):
        results = hg.prune(model, data, mlp_fraction=0.5)[1]
        own = results.pruning.own_text
        rise = math.log(own.perplexity_after / own.perplexity_before)
        assert 0 < own.loss_increase_low < rise < own.loss_increase_high
        assert own.narrow == warns == ("broad text" in repr(results))
