"""Tests sentence embeddings, with the sentence-transformers library as the oracle."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional

import headgauge as hg
from headgauge.models.attached import sentences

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
    model = hg.load("folder")
    model.save_pretrained("copy")
    oracle.tokenizer.save_pretrained("copy")
    sentences.copy_sentence_files(model, Path("copy"))
    np.testing.assert_allclose(embeddings("copy"), expected, atol=1e-5)


def test_older_files_are_read_from_the_hub_at_the_models_revision(saved, monkeypatch):
    oracle, revisions = saved(["cls", "max"]), set()
    switches = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    Path("folder/1_Pooling/config.json").write_text(json.dumps(switches))
    Path("folder/sentence_bert_config.json").write_text('{"max_seq_length": 9}')

    def download(repository, name, revision):
        revisions.add((repository, revision))
        return f"folder/{name}"

    monkeypatch.setattr(sentences, "hf_hub_download", download)
    model = hg.load("folder")
    model.config.name_or_path, model.config._commit_hash = "owner/model", "abc"
    oracle.max_seq_length = 9
    measured = embeddings(hg.attach(model, tokenizer=oracle.tokenizer))
    np.testing.assert_allclose(measured, oracle.encode(TEXTS), atol=1e-5)
    assert revisions == {("owner/model", "abc")}


def test_an_embedder_stored_as_a_language_model_is_an_embedder(saved):
    oracle = saved("lasttoken", family="llama")
    tiny.build("llama").save_pretrained("folder")
    np.testing.assert_allclose(embeddings("folder"), oracle.encode(TEXTS), atol=1e-5)


def test_an_unknown_module_is_refused_and_works_in_the_librarys_object(saved):
    oracle = saved("cls", tiny.sharpen(modules.LayerNorm(32)))
    with pytest.raises(hg.HeadgaugeError, match=r"LayerNorm.*SentenceTransformer\('folder'\)"):
        hg.attach("folder")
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
