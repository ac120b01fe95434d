"""A saved folder is its source's folder with the cut applied, and people can go on with it."""

import json
from pathlib import Path

import oracle
import pytest
import tiny
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import headgauge as hg
from headgauge.models.loading.settings import respell_config

IDS = torch.stack(tiny.token_rows((9,) * 10))
OURS = {"README.md", "headgauge-files.json", "modeling_pruned.py", "pruned_classes.py"}
RECORD = {"model_type", "pruned_from", "auto_map", "kept_heads", "cuts", "head_layout"}
HALF = ",".join(f"L{layer}H{head}" for layer in range(3) for head in range(4))


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def changed_keys(name="config.json"):
    old, new = (json.loads(Path(folder, name).read_text()) for folder in ("source", "cut"))
    return {key for key in old.keys() | new.keys() if old.get(key, ...) != new.get(key, ...)}


def put(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"This is {name}.")


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("stock", [False, True])
def test_only_the_weights_and_the_keys_of_the_cut_differ(make_tokenizer, stock):
    tiny.build("llama").save_pretrained("source")
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(50)
    tokenizer.save_pretrained("source")
    config = json.loads(Path("source/config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    config |= {"rope_theta": 5e5, "torch_dtype": config.pop("dtype"), "_name_or_path": "/home/me/m"}
    Path("source/config.json").write_text(json.dumps(config))
    put("source", "LICENSE", "tokenizer.model", "docs/use.md", ".gitattributes")
    kept = files("source")
    put(
        "source",
        "onnx/config.json",
        "model.gguf",
        "trainer_state.json",
        "training_args.bin",
        ".env",
    )
    put("source", "checkpoint-5/optimizer.pt", "checkpoint-5/config.json", "rows.txt")
    put("source", "data/train.csv", "args.json")
    Path("source/notes.md").write_text(f"Trained in {Path.cwd()}.")
    Path("source/rows.txt").write_text("the good and the bad of it is in a " * 30)

    hg.prune("source", "source/rows.txt", heads=HALF, stock=stock, seq_len=8, save="cut")

    saved = files("cut")
    assert saved.keys() - OURS == kept.keys()
    assert {name for name in kept if kept[name] != saved[name]} == {
        "config.json",
        "model.safetensors",
    }
    by_the_cut = {"num_attention_heads", "num_key_value_heads", "head_dim"} if stock else RECORD
    assert changed_keys() == by_the_cut | {"_name_or_path"}


def test_what_the_caller_has_changed_is_saved_and_the_runs_lengths_are_not(folders):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folders["distilbert"])
    model.config.id2label = dict(enumerate("xyz"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["distilbert"])
    tokenizer.model_max_length = 40
    tokenizer.backend_tokenizer.enable_truncation(30)
    rows = [{"text": "the good " * (2 + i), "label": i % 3} for i in range(12)]
    hg.prune(model, rows, fraction=0.25, tokenizer=tokenizer, seq_len=16, save="cut")
    assert hg.load("cut").config.id2label == dict(enumerate("xyz"))
    assert json.loads(Path("cut/tokenizer_config.json").read_text())["model_max_length"] == 40
    assert tokenizers.Tokenizer.from_file("cut/tokenizer.json").truncation["max_length"] == 30


def test_a_checkpoint_file_keeps_the_sources_settings_and_its_own_dtype():
    model = tiny.build("llama").bfloat16()
    model.generation_config = transformers.GenerationConfig(eos_token_id=[2, 4], do_sample=True)
    model.save_pretrained("source")
    torch.save(model.state_dict(), "tuned.pt")
    cut, results = hg.prune("source", ckpt="tuned.pt", heads=HALF, refit=False, save="cut")
    assert cut.generation_config.eos_token_id == [2, 4]
    assert not changed_keys("generation_config.json") and changed_keys() == RECORD
    loaded = transformers.AutoModelForCausalLM.from_pretrained("cut", trust_remote_code=True)
    layers = loaded(IDS[:1, :1], use_cache=True).past_key_values.layers
    n_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    assert loaded.dtype == torch.bfloat16
    assert results.pruning.after.kv_cache_bytes_per_token == n_bytes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_tensor_that_the_cut_leaves_alone_keeps_its_bits(dtype):
    model = tiny.build("llama")
    norm = model.model.norm.weight.data.clone()
    model.bfloat16().model.norm.weight.data = norm
    model.save_pretrained("source")
    hg.prune("source", heads="L0H0,L0H4", refit=False, dtype=dtype, save="cut")
    old, new = weights("source"), weights("cut")
    assert {name: old[name].dtype for name in old} == {name: new[name].dtype for name in new}
    assert all(torch.equal(old[name], new[name]) for name in old if "0.self_attn" not in name)


def test_a_16_bit_model_that_was_trained_in_float32_is_not_rounded():
    tiny.build("llama").bfloat16().save_pretrained("source")
    model = hg.load("source")
    model.model.norm.weight.data += 1e-4
    hg.prune(model, heads="L0H0,L0H4", refit=False, save="cut")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("cut", trust_remote_code=True)
    assert torch.equal(loaded.model.norm.weight, model.model.norm.weight)


@pytest.fixture
def whisper():
    model = tiny.build("whisper")
    settings = {"decoder_start_token_id": 1, "alignment_heads": [[0, 1], [1, 3]]}
    model.generation_config = transformers.GenerationConfig(**settings)
    model.save_pretrained("source")
    return model


def queries_that_time_words(model):
    layers = model.model.decoder.layers
    return [
        layers[layer].encoder_attn.q_proj.weight.unflatten(0, (-1, 8))[head].tolist()
        for layer, head in model.generation_config.alignment_heads
    ]


def test_the_heads_that_time_words_are_followed_and_go_only_if_named(whisper):
    expected = queries_that_time_words(whisper)
    batch = {"input_features": torch.randn(10, 8, 20), "decoder_input_ids": IDS, "labels": IDS}
    cut, _ = hg.prune("source", [batch], fraction=0.85, save="cut")
    assert queries_that_time_words(cut) == expected
    assert changed_keys("generation_config.json") == {"alignment_heads"}
    cut, _ = hg.prune(whisper, heads="cross.L0H1,cross.L1H0", refit=False)
    assert queries_that_time_words(cut) == expected[1:]
    moved, _ = hg.regauge(whisper, kind="permutation")
    assert queries_that_time_words(moved) == expected == queries_that_time_words(whisper)
    assert moved.generation_config.alignment_heads != whisper.generation_config.alignment_heads


def test_the_card_holds_the_licence_and_the_runs_notes_and_no_path(make_tokenizer, tmp_path):
    home = tmp_path / "secret client"
    tiny.build("gpt2").save_pretrained(home / "model")
    make_tokenizer().save_pretrained(home / "model")
    (home / "model/README.md").write_text("---\nlicense: mit\nmodel-index: []\n---\nIt is secret.")
    rows = [{"text": "the good " * (3 + i)} for i in range(12)] + [{"text": ""}]
    (home / "secret.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data, options = home / "secret.jsonl", {"fraction": 0.25, "keep_shape": True}
    results = hg.prune(home / "model", data, **options, save=home / "cut")[1]
    assert not [name for name, content in files(home / "cut").items() if b"secret" in content]
    card = (home / "cut/README.md").read_text()
    assert card.startswith("---\nlicense: mit\n---") and 'from_pretrained("cut")' in card
    assert len(results.run.notes) > 1
    assert all(
        note[-20:].replace("_", r"\_") in card for note in results.run.notes if "secret" not in note
    )


@pytest.fixture
def cut():
    tiny.build("llama").save_pretrained("source")
    heads = [f"L1H{head}" for head in range(8)] + ["L0H0", "L0H1", "L0H2", "L0H3"]
    hg.prune("source", heads=heads, refit=False, save="cut")
    return transformers.AutoModelForCausalLM.from_pretrained("cut", trust_remote_code=True)


@pytest.mark.parametrize("method", ["lora", "all-linear", "prefix"])
def test_the_result_takes_adapters(cut, method):
    peft = pytest.importorskip("peft")
    settings = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM"),
        "all-linear": peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }
    adapted = peft.get_peft_model(cut, settings[method])
    before = adapted(IDS, labels=IDS).loss
    before.backward()
    torch.optim.SGD(adapted.parameters(), lr=0.01).step()
    after = adapted(IDS, labels=IDS)
    assert after.loss < before
    if method != "prefix":
        assert torch.allclose(adapted.merge_and_unload()(IDS).logits, after.logits, atol=1e-4)


@pytest.mark.parametrize("chunks", [None, 4])
def test_the_result_generates_with_a_static_cache(cut, chunks):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
    static = cut.generate(IDS, cache_implementation="static", prefill_chunk_size=chunks, **options)
    assert torch.equal(static, cut.generate(IDS, use_cache=False, **options))


def test_an_upload_holds_the_code_that_opens_it(cut, monkeypatch):
    uploaded = set()

    class Hub:
        def create_repo(self, repo_id, **_):
            return type("Repository", (), {"repo_id": repo_id})

    def upload(_self, folder, *_args, **_kwargs):
        uploaded.update(files(folder))

    monkeypatch.setattr(transformers.modeling_utils, "hf_api", Hub, raising=False)
    monkeypatch.setattr(
        transformers.modeling_utils, "create_repo", Hub().create_repo, raising=False
    )
    monkeypatch.setattr(
        transformers.modeling_utils, "create_and_tag_model_card", lambda *_, **__: Card()
    )
    monkeypatch.setattr(transformers.PreTrainedModel, "_upload_modified_files", upload)
    cut.save_pretrained("again", push_to_hub=True)
    assert {"modeling_pruned.py", "pruned_classes.py"} <= uploaded


class Card:
    def save(self, path):
        Path(path).touch()


def test_layers_that_share_their_weights_lose_only_their_own_heads():
    model = tiny.build("gpt2")
    first, _, last = (block.attn for block in model.transformer.h)
    last.c_attn.weight, last.c_proj.weight = first.c_attn.weight, first.c_proj.weight
    with hg.edit(model, {"L0H1": 0}):
        expected = oracle.output(model)
    for inplace in (False, True):
        new, _ = hg.prune(model, heads="L0H1", refit=False, inplace=inplace, save=f"{inplace}")
        assert oracle.distance(oracle.output(new), expected) < 1e-5


def test_tensors_for_other_classes_and_files_of_a_relative_source_are_kept(monkeypatch, tmp_path):
    model = transformers.BertForPreTraining(transformers.BertConfig(**tiny.TEXT))
    model.save_pretrained("source")
    model.config.architectures = ["BertForMaskedLM"]
    model.config.save_pretrained("source")
    put("source", "LICENSE")
    loaded = hg.load("source")
    monkeypatch.chdir("source")
    hg.prune(loaded, heads="L0H0", refit=False, save=tmp_path / "cut")
    assert weights(tmp_path / "cut").keys() == weights(".").keys()
    assert (tmp_path / "cut/LICENSE").exists()


def test_an_older_config_with_the_keys_of_its_text_model_at_the_top_stays_flat():
    stored = tiny.GROUPED | {"model_type": "qwen2_vl", "rope_theta": 1e6, "vision_config": {}}
    Path("old.json").write_text(json.dumps(stored))
    config = transformers.Qwen2VLConfig.from_json_file("old.json")
    config.text_config.intermediate_size = 30
    config.to_json_file("new.json")
    respell_config(Path("new.json"), Path("old.json"), type(config), torch.float32)
    assert json.loads(Path("new.json").read_text()) == stored | {"intermediate_size": 30}
