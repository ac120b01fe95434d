"""The pruned model as it is served: from 8-bit files, as an embedder, and writing text."""

from pathlib import Path

import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg


def test_each_runtime_has_the_figures_of_its_own_file(voter, voting_rows):
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = voting_rows(400, seed=1)
    options = {"mlp_fraction": 0.5, "onnx": True, "int8": True, "save": "cut"}
    _, results = hg.prune(voter, voting_rows(100, seed=0), eval_data=rows, **options)
    found = {(row.runtime, row.pruned): row for row in results.pruning.runtimes}
    assert list(found) == [(r, p) for r in ("torch", "onnx", "onnx-int8") for p in (False, True)]
    ids = torch.stack([row["input_ids"] for row in rows]).numpy()
    for runtime, name in (("onnx", "model.onnx"), ("onnx-int8", "model_int8.onnx")):
        session = onnxruntime.InferenceSession(f"cut/{name}")
        (logits,) = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        accuracy = np.mean(logits.argmax(1) == [row["label"] for row in rows])
        assert found[runtime, True].task["accuracy"] == pytest.approx(accuracy, abs=0.006)
        assert found[runtime, True].file_bytes == Path("cut", name).stat().st_size
    assert b"MatMulInteger" in Path("cut/model_int8.onnx").read_bytes()
    assert found["onnx", False].task == found["torch", False].task
    assert found["onnx", False].speedup == found["torch", False].speedup == 1
    assert results.pruning.speedup == found["onnx-int8", True].speedup
    assert "| ONNX in 8 bits, pruned |" in Path("cut/README.md").read_text(encoding="utf-8")


def test_an_embedder_is_told_to_embed_its_index_again():
    results = hg.prune(tiny.build("bert-bare"), tiny.token_rows([9] * 30), fraction=0.5)[1]
    text = " ".join(repr(results).split())
    assert "earest neighbours kept went from 100.0%" in text and "must be embedded again" in text
    results.save("out")
    assert "in nats" not in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_replies_are_the_models_own_and_stay_out_of_the_card(folders, family, monkeypatch):
    monkeypatch.setattr("headgauge.pruning.figures.replies._REPLY_LENGTH", 8)
    prompts = [f"the {a} of {b} is not" for a in ("good", "bad", "na") for b in ("a", "it", "the")]
    rows = [{"prompt": prompt, "answer": "it is"} for prompt in prompts * 3]
    intact, tokenizer = hg.load(folders[family]), hg.attach(folders[family]).spec.tokenizer
    cut, results = hg.prune(
        folders[family], rows, eval_data=rows, heads="*L0H1", refit=False, save="cut"
    )
    found = results.pruning
    assert len(found.samples) == 3 and found.before.tokens_per_second > 0
    for sample in found.samples:
        ids = tokenizer(sample.prompt, return_tensors="pt").input_ids
        if family == "gpt2":
            ids = torch.cat([torch.tensor([[1]]), ids], 1)
        for model, reply in ((intact, sample.before), (cut, sample.after)):
            written = model.generate(ids, max_new_tokens=8)[
                0, ids.shape[1] if family == "gpt2" else 1 :
            ]
            assert (
                tokenizer.decode(written[written != 2], clean_up_tokenization_spaces=False) == reply
            )
    assert any(sample.before != sample.after for sample in found.samples)
    card, text = Path("cut/README.md").read_text(encoding="utf-8"), " ".join(repr(results).split())
    assert found.samples[0].prompt in text and found.samples[0].prompt not in card
    assert "tokens a second" in card and "Each token that the cache keeps takes" in text


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "qwen3_5", "t5"])
def test_the_size_of_the_cache_is_what_a_token_adds_to_it(family, monkeypatch):
    def cached_bytes(module, length):
        ids = torch.full((1, length), 5)
        decoder = {"decoder_input_ids": ids} if family == "t5" else {}
        cache = module(ids, **decoder, use_cache=True).past_key_values
        layers = (cache.self_attention_cache if decoder else cache).layers
        return sum(x.keys.nbytes + x.values.nbytes for x in layers if hasattr(x, "keys"))

    model = tiny.build(family)
    layer = {"qwen3_5": "L3", "t5": "dec.L1"}.get(family, "L1")
    heads = f"{layer}H*"
    warnings = []
    monkeypatch.setattr("transformers.utils.generic.logger.warning_once", warnings.append)
    cut, results = hg.prune(model, heads=heads, refit=False)
    assert not warnings
    for module, figures in ((model, results.pruning.before), (cut, results.pruning.after)):
        assert figures.kv_cache_bytes_per_token == cached_bytes(module, 3) - cached_bytes(module, 2)


def test_a_model_that_cannot_write_is_still_pruned():
    model = tiny.build("t5", num_layers=1, num_decoder_layers=2)
    examples = oracle.examples_for(hg.attach(model), (13, 11, 12) * 4)
    found = hg.prune(model, examples, heads="enc.L0H0", refit=False)[1].pruning
    assert found.measured and not found.samples


def test_batches_takes_more_of_a_text_for_the_evaluation(folders):
    words = np.random.default_rng(0).choice(["the", "good", "of", "a", "bad", "is", "it"], 4000)
    Path("text.txt").write_text(" ".join(words))
    options = {"eval_data": "text.txt", "heads": "L0H0", "refit": False, "seq_len": 8}
    for batches, n_windows in ((2, 32), (5, 40)):
        found = hg.prune(folders["gpt2"], "text.txt", **options, batches=batches)[1].pruning
        assert f"{n_windows} examples" in found.evaluation
