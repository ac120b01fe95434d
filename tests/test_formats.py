"""Files that were stored by a release must open whole in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import headgauge as hg
from headgauge.engine.scheduling.journal import read_journal
from headgauge.engine.scoring.totals import N_SUMS

FIXTURES = Path(__file__).with_name("fixtures")
IDS = torch.arange(5, 14)[None]


def contains(found, stored):
    if isinstance(stored, dict):
        return all(key in found and contains(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(contains, found, stored))
    return found == stored


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("results-*.json")), ids=lambda p: p.name)
def test_stored_results_open_whole_and_draw(path):
    results = hg.read_results(path)
    stored = json.loads(path.read_text())
    assert contains(results.to_dict(), stored | {"format": results.to_dict()["format"]})
    assert "Findings" in results.save("out").read_text()


def test_a_stored_journal_opens():
    path = FIXTURES / "journal-1.jsonl"
    entries = read_journal(path, json.loads(path.read_text().splitlines()[0])["run"])
    assert entries.pop("kernel") == "default" and entries.pop("positions per batch") == 1024
    assert entries and all(len(sums[0][0][0]) == N_SUMS for sums in entries.values())


def test_stored_pruned_models_give_their_stored_logits():
    expected = load_file(FIXTURES / "pruned-1-logits.safetensors")
    folder = hg.load(FIXTURES / "pruned-1")
    assert torch.allclose(folder(IDS).logits, expected["folder"], atol=1e-4)
    assert [layer.removed for layer in hg.attach(folder).layers] == [(0, 1, 2, 3), (2,)]
    Path("net.py").write_text("import tiny\nbuild = lambda: tiny.HomeMade((3,))")
    state = hg.load("net.py:build", ckpt=FIXTURES / "pruned-1-state.safetensors")
    assert torch.allclose(state(IDS), expected["state"], atol=1e-4)


def test_newer_formats_are_refused():
    Path("results.json").write_text('{"format": 2}')
    Path("journal-0.jsonl").write_text('{"format": 2}')
    config = Path(shutil.copytree(FIXTURES / "pruned-1", "pruned"), "config.json")
    config.write_text(config.read_text().replace("pruned_v1", "pruned_v3"))
    save_file({"w": torch.ones(1)}, "state.safetensors", {"headgauge_pruned": '{"format": 3}'})
    Path("net.py").write_text("from tiny import uneven")
    for attempt in (
        lambda: hg.read_results("results.json"),
        lambda: read_journal(Path("journal-0.jsonl"), ""),
        lambda: hg.load("pruned"),
        lambda: hg.load("net.py:uneven", ckpt="state.safetensors"),
    ):
        with pytest.raises(hg.HeadgaugeError, match="upgrade headgauge"):
            attempt()
