"""Models are fetched from a hub on the loopback interface, which serves folders as revisions."""

import hashlib
import http.server
import importlib.util
import json
import threading
from pathlib import Path

import huggingface_hub
import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers

import headgauge as hg

NAME = "lab/tiny"
COMMITS = {"main": "a" * 40, "step1000": "b" * 40}
IDS = torch.stack(tiny.token_rows((9, 9, 9)))
FAILURES = {
    "gated": (403, "GatedRepo"),
    "private": (401, "RepoNotFound"),
    "expired": (401, None),
    "forbidden": (403, None),
}


class Hub(http.server.BaseHTTPRequestHandler):
    root: Path

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(body)}).items():
            if value is not None:
                self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        _, repository, kind, revision, file = [*parts, "", "", "", ""][:5]
        if repository in FAILURES:
            status, code = FAILURES[repository]
            message = "Invalid credentials in Authorization header"
            return self.answer(status, X_Error_Code=code, X_Error_Message=message)
        commit = COMMITS.get(revision or "main", revision)
        if commit not in COMMITS.values():
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if kind in ("", "revision"):
            return self.answer(200, json.dumps({"id": NAME, "sha": commit}).encode())
        path = self.root / commit / file
        if kind == "tree" and not file:
            return self.answer(200, b"[]")
        if not path.is_file():
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        body = path.read_bytes()
        return self.answer(200, body, X_Repo_Commit=commit, ETag=hashlib.sha1(body).hexdigest())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def served(tmp_path_factory, make_tokenizer):
    root = tmp_path_factory.mktemp("hub")
    models = {"main": tiny.build("llama"), "step1000": tiny.build("llama", 1, num_hidden_layers=2)}
    for revision, model in models.items():
        model.save_pretrained(root / COMMITS[revision])
        tokenizer = make_tokenizer()
        tokenizer.model_max_length = 70 if revision == "main" else 60
        tokenizer.save_pretrained(root / COMMITS[revision])
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), type("Own", (Hub,), {"root": root}))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}", models
    server.shutdown()
    server.server_close()


@pytest.fixture
def models(served, monkeypatch, tmp_path):
    address, models = served
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    if shared := getattr(transformers.utils.hub, "hf_api", None):
        monkeypatch.setattr(shared(), "endpoint", address)
    return models


def test_a_revision_gives_its_weights_config_and_tokenizer(models, monkeypatch):
    old = models["step1000"]
    attached = hg.attach(NAME, revision="step1000")
    assert attached.spec.tokenizer.model_max_length == 60
    assert hg.attach(NAME).spec.tokenizer.model_max_length == 70
    results = hg.ablate(attached, IDS, heads="L0H0")
    assert results.ablation.baseline == pytest.approx(old(IDS, labels=IDS).loss.item(), abs=1e-5)
    assert results.run.revision == COMMITS["step1000"]
    loaded = hg.attach(hg.load(NAME, revision="step1000"))
    assert (loaded.revision, loaded.spec.tokenizer.model_max_length) == (COMMITS["step1000"], 60)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # The cache has both.
    streamed = hg.measure_weights(NAME, revision="step1000")
    assert "read from the files" in streamed.run.layout
    assert streamed.run.revision == COMMITS["step1000"]
    expected = hg.measure_weights(old).geometry.ov_rank
    np.testing.assert_allclose(oracle.flat(streamed.geometry.ov_rank), oracle.flat(expected))
    assert hg.compare(old, NAME, revision_b="step1000").comparison.equivalent
    assert not hg.compare(NAME, NAME, revision_a="step1000").comparison.equivalent
    with pytest.raises(hg.HeadgaugeError, match="revision step2 is not in the local cache"):
        hg.load(NAME, revision="step2")


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("lab/gated", {}, "gated; ask for access"),
        ("lab/private", {}, "if it is private, log in"),
        ("lab/expired", {}, "not accept your token"),
        ("lab/forbidden", {}, "denies access"),
        (NAME, {"revision": "step2"}, "no branch, tag or commit step2"),
        (NAME, {"model_args": {"revision": "step1000"}}, "use revision="),
        (NAME, {"model_args": {"torch_dtype": "bfloat16"}}, "use dtype="),
        (NAME, {"model_args": {"token": "x"}}, "HF_TOKEN"),
        (NAME, {"model_args": {"subfolder": "x"}}, "name their folder"),
    ],
)
def test_a_failure_names_its_cause_and_the_next_step(models, name, options, said):
    with pytest.raises(hg.HeadgaugeError, match=said):
        hg.load(name, **options)


def test_only_a_hub_name_has_revisions(folders):
    for model in (folders["gpt2"], "net.py:build", "net.py", tiny.build("gpt2")):
        with pytest.raises(hg.HeadgaugeError, match="only a model named on the hub"):
            hg.measure_weights(model, revision="step1000")


@pytest.mark.skipif(importlib.util.find_spec("sentencepiece"), reason="sentencepiece is here")
def test_a_missing_sentencepiece_is_named():
    tiny.build("llama").save_pretrained("model")
    Path("model/tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    Path("text.txt").write_text("The cat sat on the mat. " * 20)
    with pytest.raises(hg.HeadgaugeError, match="pip install sentencepiece"):
        hg.ablate("model", "text.txt")


def test_revisions_are_tracked_and_a_missing_one_is_skipped(models):
    series = hg.track(NAME, data=IDS, revision=["step2000", "step1000"], skip_probe=True).series
    assert series.steps == (1000,) and "no branch, tag or commit" in series.skipped["step2000"]
    expected = oracle.loss(models["step1000"], [{"input_ids": IDS}], "causal")
    assert series.baseline[0] == pytest.approx(expected, abs=1e-5)
