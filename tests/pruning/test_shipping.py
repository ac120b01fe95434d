"""Saved folders: they load without headgauge, and are the same pipeline."""

import copy
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import headgauge as hg
from headgauge.models.loading.precision import stored_precision
from headgauge.models.loading.rewriting import plain_copy
from headgauge.models.loading.shipping import Destination, shipped
from headgauge.models.surgery.operation import KeptUnits, operate

FIXTURES = Path(__file__).parents[1] / "fixtures"
IDS = torch.stack(tiny.token_rows((9,) * 10))
TEXTS = ["the good of a bad", "it is not in the"]
HEADS = {  # What stays. A family in no table, and one with its own code, are among them.
    "gpt2": {"L0": [], "L2": [0, 3]},
    "llama": {"L0": [4, 5, 6, 7], "L1": [0, 2, 5, 6]},
    "phi3": {"L1": [1, 2]},
    "bloom": {"L1": [1, 3]},
    "t5": {"enc.L0": [2], "dec.L0": [1, 3], "cross.L1": []},
    "granite": {"L1": [2, 3], "L2": []},
    "own": {"L1": [0, 4]},
    "bert": {"L1": [0, 2, 3]},
}
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""
WITHOUT_HEADGAUGE = """
import json, sys
sys.modules["headgauge"] = None
import torch, transformers

torch.set_num_threads(1)  # With more, one thread's part of torch 2.11's first pass can be inexact.
ids, found = torch.load("ids.pt"), {}
for name, lines in json.load(open("lines.json")).items():
    exec("\\n".join(lines), scope := {})
    model = scope["model"]
    if name == "sentences":
        found[name] = model.encode(sys.argv[1:], convert_to_tensor=True)
        continue
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if name == "t5" else {})
    found[name] = model(**inputs).logits.detach()
    if model.can_generate():
        texts = [model.generate(ids[:1], max_new_tokens=4, use_cache=c) for c in (True, False)]
        assert torch.equal(*texts), name
    if name in ("gpt2", "own", "granite"):
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.save_pretrained(f"tuned-{name}")
        again = transformers.AutoModelForCausalLM.from_pretrained(
            f"tuned-{name}", trust_remote_code=True
        )
        found[f"tuned-{name}"] = model(ids).logits.detach()
        assert torch.allclose(again(ids).logits, found[f"tuned-{name}"], atol=1e-5)
filler = transformers.pipeline("fill-mask", "bert", trust_remote_code=True)
found["filled"] = filler("the [MASK] of a")[0]["token"]
base = transformers.AutoModel.from_pretrained("gpt2", trust_remote_code=True)
found["base"] = base(ids).last_hidden_state.detach()
torch.save(found, "found.pt")
"""


def ship(model, heads, folder, *, onnx=False, **options):
    """Cut these heads and a third of the neurons. Returns the masked model, and what was saved."""
    source = hg.attach(model, **options)
    masked = hg.attach(copy.deepcopy(source.module))
    with torch.no_grad():
        for site in (site for site in masked.sites if site.name in heads):
            columns = site.out.read()[0].unflatten(1, (len(site.heads), site.d_head))
            columns[:, [i for i, head in enumerate(site.heads) if head not in heads[site.name]]] = 0
        for mlp in masked.mlps:
            mlp.reader.read()[0][:, ::3] = 0
    neurons = {mlp.name: [i for i in range(mlp.reader.n_in) if i % 3] for mlp in source.mlps}
    assert neurons
    before, new = oracle.state_of(source.module), plain_copy(source, only=())
    destination = Destination(
        folder=Path(folder), onnx=onnx, int8=False, options=options, private=()
    )
    operate(new, KeptUnits(heads=heads, neurons=neurons), stock=False)
    with shipped(source, new, stored_precision(source.module), destination) as result:
        (result.staging / "README.md").write_text("A card.")
    assert oracle.state_of(source.module) == before
    return masked.module, result


def run(lines):
    exec("\n".join(lines), scope := {})
    return scope


def sentence_folder(folders, name="encoder"):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    tiny.build("bert-bare", num_hidden_layers=1).save_pretrained(name)
    transformers.AutoTokenizer.from_pretrained(folders["bert"]).save_pretrained(name)
    parts = [modules.Transformer(name), modules.Pooling(32, "cls"), modules.Normalize()]
    (model := library.SentenceTransformer(modules=parts)).save(name, create_model_card=False)
    return model


def source_of(family, folders):
    if family == "granite":
        config = transformers.GraniteConfig(**tiny.GROUPED)
        return tiny.sharpen(transformers.GraniteForCausalLM(config))
    if family == "own":
        tiny.build("llama").save_pretrained("source")
        Path("source/code.py").write_text(OWN_CODE)
        config = json.loads(Path("source/config.json").read_text())
        classes = {"AutoConfig": "code.OwnConfig", "AutoModelForCausalLM": "code.OwnForCausalLM"}
        config.update(model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
        Path("source/config.json").write_text(json.dumps(config))
        return hg.load("source", trust=True)
    return folders.get(family) or tiny.build(family)


def test_folders_load_generate_and_train_without_headgauge(folders):
    masked, lines = {}, {}
    for family, heads in HEADS.items():
        masked[family], result = ship(source_of(family, folders), heads, family)
        lines[family] = result.load_lines
    whole = sentence_folder(folders)
    encoder, result = ship("encoder", {"L0": [1, 2]}, 'it\'s "new"')
    whole.transformers_model.load_state_dict(encoder.state_dict())
    Path("lines.json").write_text(json.dumps(lines | {"sentences": result.load_lines}))
    torch.save(IDS, "ids.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_HEADGAUGE, *TEXTS], check=True)

    found = torch.load("found.pt")
    for family, model in masked.items():
        inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if family == "t5" else {})
        assert torch.allclose(found[family], model(**inputs).logits, atol=1e-4), family
    assert torch.allclose(found["base"], masked["gpt2"].base_model(IDS)[0], atol=1e-4)
    assert torch.allclose(
        found["sentences"], whole.encode(TEXTS, convert_to_tensor=True), atol=1e-4
    )
    text = transformers.AutoTokenizer.from_pretrained(folders["bert"])("the [MASK] of a").input_ids
    assert found["filled"] == masked["bert"](torch.tensor([text])).logits[0, 2].argmax()
    tuned = hg.attach("tuned-granite")
    assert torch.allclose(tuned.module(IDS).logits, found["tuned-granite"], atol=1e-4)
    assert not torch.allclose(found["tuned-granite"], found["granite"], atol=1e-2)
    assert [layer.removed for layer in tuned.layers] == [(), (0, 1), (0, 1, 2, 3)]


def test_a_model_that_transformers_loaded_is_pruned_again(folders):
    ship(source_of("granite", folders), HEADS["granite"], "once")
    once = transformers.AutoModelForCausalLM.from_pretrained("once", trust_remote_code=True)
    masked, _ = ship(once, {"L0": [0, 3]}, "twice")
    assert torch.allclose((twice := hg.load("twice"))(IDS).logits, masked(IDS).logits, atol=1e-4)
    assert twice.model.layers[0].mlp.down_proj.in_features == 17
    assert [layer.removed for layer in hg.attach(twice).layers] == [(1, 2), (0, 1), (0, 1, 2, 3)]


def test_the_folder_keeps_its_pipeline_and_its_card_and_may_be_replaced(folders):
    shutil.copytree(folders["gpt2"], "chat")
    Path("chat/chat_template.jinja").write_text("{{ messages[0].content }} :")
    Path("chat/generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    scope = run(ship("chat", HEADS["gpt2"], "cut")[1].load_lines)
    chat = [{"role": "user", "content": "good"}]
    assert scope["tokenizer"].apply_chat_template(chat, tokenize=False) == "good :"
    assert scope["model"].generation_config.top_k == 7
    assert "README.md" in json.loads(Path("cut/headgauge-files.json").read_text())
    ship("chat", {}, "cut")
    with pytest.raises(RuntimeError):  # Neurons alone are gone, and none is made up at random.
        transformers.GPT2LMHeadModel.from_pretrained("cut")


def test_a_sentence_transformer_is_saved_as_one(folders):
    masked, result = ship(sentence_folder(folders), {"L0": [1, 2]}, "cut")
    expected = masked.encode(TEXTS, convert_to_tensor=True)
    for model in (result.model.module, run(result.load_lines)["model"]):
        assert torch.allclose(model.encode(TEXTS, convert_to_tensor=True), expected, atol=1e-4)
    assert hg.attach("cut").layers[0].removed == (0, 3) == result.model.layers[0].removed


@pytest.mark.parametrize("source", ["pruned-1", "pruned-1-whole.pickle", "state"])
def test_format_1_is_pruned_again_into_format_2(source):
    Path("net.py").write_text("import tiny\nbuild = lambda: tiny.HomeMade((3,))")
    if source == "state":
        model, options = "net.py:build", {"ckpt": FIXTURES / "pruned-1-state.safetensors"}
    elif source == "pruned-1":
        auto = transformers.AutoModelForCausalLM
        model, options = auto.from_pretrained(FIXTURES / source, trust_remote_code=True), {}
    else:
        model, options = torch.load(FIXTURES / source, weights_only=False), {}
        counts = [layer.n_heads for layer in hg.attach(model).layers]
        Path("net.py").write_text(f"import tiny\nbuild = lambda: tiny.HomeMade({counts})")
    masked, result = ship(model, {}, "again", **options)
    loaded = run(result.load_lines)["model"]
    assert oracle.distance(oracle.output(loaded), oracle.output(masked)) < 1e-5
    assert hg.attach(loaded).layers == hg.attach(model, **options).layers
    assert not any("headgauge.pruned_v1" in file.read_text() for file in Path("again").glob("*.py"))


def test_format_2_gives_its_stored_logits():
    expected, ids = load_file(FIXTURES / "pruned-2-logits.safetensors"), torch.arange(5, 14)[None]
    folder, auto = FIXTURES / "pruned-2", transformers.AutoModelForCausalLM
    for model in (hg.load(folder), auto.from_pretrained(folder, trust_remote_code=True)):
        assert torch.allclose(model(ids).logits, expected["folder"], atol=1e-4)
        assert [layer.removed for layer in hg.attach(model).layers] == [(0, 1, 2, 3), (2,)]
    Path("net.py").write_text("import tiny\nbuild = lambda: tiny.HomeMade((3,))")
    state = hg.load("net.py:build", ckpt=FIXTURES / "pruned-2-state.safetensors")
    assert torch.allclose(state(ids), expected["state"], atol=1e-4)


def test_a_record_is_data_and_sets_only_sizes():
    folder = Path(shutil.copytree(FIXTURES / "pruned-2", "cut"))
    for file in folder.glob("*.py"):
        file.write_text("raise SystemExit")
    config = json.loads((folder / "config.json").read_text())
    config["cuts"]["base_model.h.1.attn"]["sizes"] |= {"forward": 1, "__class__": "os.system"}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(hg.load("cut")(IDS).logits, hg.load(FIXTURES / "pruned-2")(IDS).logits)
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["Trainer"]}))
    with pytest.raises(hg.HeadgaugeError, match="no class Trainer"):
        hg.load("cut")

    Path("net.py").write_text("from tiny import uneven")
    record = {"format": 2, "kept_heads": {}, "cuts": {"readout": {"shapes": {"gain": [1]}}}}
    save_file({"w": torch.ones(1)}, "w.safetensors", {"headgauge_pruned": json.dumps(record)})
    with pytest.raises(hg.HeadgaugeError, match="record of pruning does not fit HomeMade"):
        hg.load("net.py:uneven", ckpt="w.safetensors")


def test_an_exported_encoder_runs_at_other_sizes(folders):
    pytest.importorskip("onnxruntime")
    whole = sentence_folder(folders)
    encoder, result = ship("encoder", {"L0": [1, 2]}, "cut", onnx=True)
    whole.transformers_model.load_state_dict(encoder.state_dict())
    texts = [*TEXTS, "a", "the " * 30]
    inputs = dict(whole.tokenizer(texts, padding=True, return_tensors="np"))
    names = ["last_hidden_state", "sentence_embedding"]
    states, embeddings = run(result.load_lines)["session"].run(names, inputs)
    assert embeddings == pytest.approx(whole.encode(texts), abs=1e-4)
    assert states.shape == (4, 32, 32) and 0 < result.onnx_files.error < 1e-4
    assert b"modeling_bert.py" not in Path("cut/model.onnx").read_bytes()


def test_what_cannot_be_exported_is_refused_before_the_work(monkeypatch):
    class Branching(tiny.HomeMade):
        def forward(self, ids):
            return super().forward(ids if ids.max() < tiny.VOCAB else ids * 0)

    pytest.importorskip("onnxruntime")
    source = hg.attach(tiny.sharpen(Branching((3,))))
    monkeypatch.setattr("headgauge.api.pruning.make_plan", None)
    with pytest.raises(hg.HeadgaugeError, match="Branching cannot be exported"):
        hg.prune(source, IDS, fraction=0.4, onnx=True, save="cut")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(hg.HeadgaugeError, match=r"needs onnxscript.*headgauge\[onnx\]"):
        hg.prune(source, IDS, fraction=0.4, onnx=True, save="cut")


def test_a_sentence_transformer_is_exported_and_its_8_bit_neighbours_are_given(folders):
    onnxruntime = pytest.importorskip("onnxruntime")
    words = ["good", "bad", "it", "the", "of", "a"]
    rows = [
        {"text": f"{a} {b} is", "text_pair": f"not {b} in {a}", "label": i % 11 / 2}
        for i, (a, b) in enumerate(itertools.permutations(words, 2))
    ]
    options = {"heads": "L0H1", "refit": False, "onnx": True, "int8": True, "save": "cut"}
    cut, results = hg.prune(sentence_folder(folders), rows, eval_data=rows, **options)
    session = onnxruntime.InferenceSession("cut/model.onnx")
    inputs = cut.tokenizer(TEXTS, padding=True, return_tensors="np", return_token_type_ids=True)
    feed = {wanted.name: inputs[wanted.name] for wanted in session.get_inputs()}
    (embeddings,) = session.run(["sentence_embedding"], feed)
    assert embeddings == pytest.approx(cut.encode(TEXTS), abs=1e-4)
    kept = results.pruning.runtimes[-1].task["neighbours_kept"]
    card = " ".join(Path("cut/README.md").read_text(encoding="utf-8").split())
    assert f"neighbours kept from that file is {kept:.1%}" in card
