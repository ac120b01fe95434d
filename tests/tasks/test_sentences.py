"""Tests sentence embeddings, with the sentence-transformers library as the oracle."""

import copy
from pathlib import Path

import numpy as np
import pytest
import tiny
import tokenizers
import torch
from torch import nn
from torch.nn import functional

import headgauge as hg

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = ["the good and the bad of it", "a good one", "it is in the bad of the good and of a " * 2]
MODES = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]


@pytest.fixture
def saved(make_tokenizer):
    def save(mode, *later, family="bert-bare"):
        model = tiny.build(family)
        model.save_pretrained("base")
        make_tokenizer("[BOS] $A [EOS]").save_pretrained("base")
        first = modules.Transformer("base", max_seq_length=12)
        oracle = library.SentenceTransformer(modules=[first, modules.Pooling(32, mode), *later])
        oracle.cpu().eval().save("folder", create_model_card=False)
        return oracle

    return save


def embeddings(model):
    """Returns the embeddings as a metric receives them, in the order of the texts."""
    by_id = {}

    def keep(output, batch):
        for i, row in zip(batch.ids, output, strict=True):
            by_id.setdefault(i, row)
        return output[:, 0]

    hg.ablate(model, TEXTS, metric=keep, heads="L2H0")
    return torch.stack([by_id[i] for i in range(len(TEXTS))])


def test_every_pooling_a_projection_and_a_norm_equal_the_librarys(saved):
    torch.manual_seed(0)
    dense = modules.Dense(6 * 32, 10), modules.Dense(10, 7, False, nn.Identity())
    oracle = saved(MODES, *dense, modules.Normalize())
    expected = oracle.encode(TEXTS)
    np.testing.assert_allclose(embeddings(copy.deepcopy(hg.load("folder"))), expected, atol=1e-5)
    hg.regauge("folder", save="copy")
    np.testing.assert_allclose(embeddings("copy"), expected, atol=1e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_default_prompt_and_lower_casing_are_applied(saved, make_tokenizer, include_prompt):
    oracle = saved("mean")
    oracle.prompts, oracle.default_prompt_name = {"query": "Of The "}, "query"
    oracle[1].include_prompt = include_prompt
    oracle.save("folder", create_model_card=False)
    cased = make_tokenizer("[BOS] $A [EOS]")
    cased.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    cased.save_pretrained("folder")
    Path("folder/sentence_bert_config.json").write_text(
        '{"max_seq_length": 9, "do_lower_case": true}'
    )
    oracle = library.SentenceTransformer("folder", device="cpu")
    expected = oracle.encode(TEXTS)
    assert abs(expected - oracle.encode(TEXTS, prompt="")).max() > 1e-2
    for model in ("folder", oracle):
        np.testing.assert_allclose(embeddings(model), expected, atol=1e-5)


def test_an_embedder_stored_as_a_language_model_is_an_embedder(saved):
    oracle = saved("lasttoken", family="llama")
    tiny.build("llama").save_pretrained("folder")
    np.testing.assert_allclose(embeddings("folder"), oracle.encode(TEXTS), atol=1e-5)


def test_any_module_of_the_library_runs_in_a_folder_and_in_its_object(saved):
    oracle = saved("cls", tiny.sharpen(modules.LayerNorm(32)))
    np.testing.assert_allclose(embeddings("folder"), oracle.encode(TEXTS), atol=1e-5)
    before = oracle.encode(TEXTS, convert_to_tensor=True)
    keep = (torch.arange(32) // 8 != 1).float()
    out = oracle[0].auto_model.encoder.layer[1].attention.output.dense
    with out.register_forward_pre_hook(lambda _, args: args[0] * keep):
        after = oracle.encode(TEXTS, convert_to_tensor=True)
    expected = float(1 - functional.cosine_similarity(before, after).mean())
    assert hg.ablate(oracle, TEXTS).ablation.delta[1][1] == pytest.approx(expected, abs=1e-5)
    assert expected > 1e-3
    pruned, results = hg.prune(oracle, TEXTS * 4, fraction=0.25, eval_data=TEXTS)
    after = pruned.encode(TEXTS, convert_to_tensor=True)
    expected = float(1 - functional.cosine_similarity(before, after).mean())
    assert results.pruning.after.loss == pytest.approx(expected, abs=1e-5)
