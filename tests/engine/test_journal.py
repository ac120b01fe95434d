import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import accelerate
import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg
from headgauge.engine.scheduling import journal

IDS = torch.stack(tiny.token_rows([9] * 7))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Four heads make a piece, so that a tiny sweep has enough pieces to be stopped midway."""
    monkeypatch.setattr("headgauge.engine.engine._POSITIONS_IN_A_PIECE", 1)


def interrupted(monkeypatch, failure, *arguments, **options):
    """Run until the fifth piece of work is to be recorded."""
    add, count = journal.Journal.add, iter(range(7))

    def failing(self, key, value):
        if next(count, None) is None:
            raise failure
        add(self, key, value)

    with monkeypatch.context() as patch, pytest.raises(type(failure)):
        patch.setattr(journal.Journal, "add", failing)
        hg.ablate(*arguments, out="out", batch_size=2, **options)


def pieces_run(monkeypatch, *arguments, **options):
    add, keys = journal.Journal.add, []
    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "add", lambda s, k, v: (keys.append(k), add(s, k, v)))
        results = hg.ablate(*arguments, out="out", batch_size=2, **options)
    return sum(":" in key for key in keys), oracle.flat(results.ablation.delta)


def test_a_run_goes_on_where_it_stopped_even_after_half_a_line(monkeypatch):
    model = tiny.build("gpt2")
    total, expected = pieces_run(monkeypatch, model, IDS)
    interrupted(monkeypatch, KeyboardInterrupt(), model, IDS)
    path = Path("out/journal-0.jsonl")
    assert '["kernel"' in path.read_text() and '["positions per batch"' in path.read_text()
    path.write_bytes(path.read_bytes()[:-9])
    remaining, found = pieces_run(monkeypatch, model, IDS)
    assert remaining == total - 4 and not path.exists()
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_sweep_with_gradients_goes_on_too(monkeypatch):
    model = tiny.build("gpt2")
    total, expected = pieces_run(monkeypatch, model, IDS, exact=5)
    interrupted(monkeypatch, KeyboardInterrupt(), model, IDS, exact=5)
    remaining, found = pieces_run(monkeypatch, model, IDS, exact=5)
    assert remaining == total - 5
    np.testing.assert_allclose(found, expected, atol=1e-12)


def offloaded(shift):
    """The weight that differs is on disk, and belongs to a position that no input reaches."""
    model = tiny.build("gpt2")
    model.transformer.wpe.weight.data[-1] += shift
    places = {f"transformer.{name}": "cpu" for name in ("wte", "drop", "ln_f", "h")}
    places |= {"lm_head": "cpu", "transformer.wpe": "disk"}
    return accelerate.dispatch_model(model, places, offload_dir=f"offload-{shift}")


@pytest.mark.parametrize("change", ["model", "data", "mode", "hook", "offloaded"])
def test_a_changed_run_never_reuses_the_journal(monkeypatch, change):
    model = offloaded(0.0) if change == "offloaded" else tiny.build("gpt2")
    interrupted(monkeypatch, KeyboardInterrupt(), model, IDS)
    model = offloaded(1.0) if change == "offloaded" else model
    if change == "hook":
        model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: 1.01 * output)
    model.transformer.h[2].mlp.c_fc.bias.data[0] += change == "model"
    ids, mode = IDS.roll(int(change == "data"), 1), "mean" if change == "mode" else "zero"
    assert pieces_run(monkeypatch, model, ids, mode=mode)[0] == 12


def test_another_adapter_starts_afresh(monkeypatch):
    peft = pytest.importorskip("peft")
    settings = {"r": 2, "target_modules": ["up_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(tiny.build("qwen2"), peft.LoraConfig(**settings))
    model.add_adapter("second", peft.LoraConfig(**settings))
    interrupted(monkeypatch, KeyboardInterrupt(), model, IDS)
    model.set_adapter("second")
    expected = oracle.flat(hg.ablate(model, IDS).ablation.delta)
    np.testing.assert_allclose(pieces_run(monkeypatch, model, IDS)[1], expected, atol=1e-5)


def test_a_tokenizer_object_keeps_the_journal_and_a_callable_metric_says_why_not(
    monkeypatch, make_tokenizer
):
    model, texts = tiny.build("gpt2"), ["the good and the bad"] * 7
    interrupted(monkeypatch, KeyboardInterrupt(), model, texts, tokenizer=make_tokenizer())
    assert pieces_run(monkeypatch, model, texts, tokenizer=make_tokenizer())[0] == 12 - 5
    notes = hg.ablate(model, IDS, metric=lambda out, _: out[:, 0, 0], out="out").run.notes
    assert any("No journal" in note for note in notes)


def test_a_users_own_files_are_left_alone(monkeypatch):
    own = {
        "journal-articles.jsonl": '{"text": "an article"}\n',
        "journal-0.jsonl": '{"format": "essay", "run": 1}\n',
        "journal-2024.jsonl": "\n[1, 2]\n",
        ".lock": "mine",
    }
    model, out = tiny.build("gpt2"), Path("out")
    out.mkdir()
    for name, text in own.items():
        (out / name).write_text(text)
    interrupted(monkeypatch, KeyboardInterrupt(), model, IDS)
    assert pieces_run(monkeypatch, model, IDS)[0] == 12 - 5
    assert {name: (out / name).read_text() for name in own} == own
    assert len([*out.glob("journal-*")]) == 3
    hg.ablate(model, IDS, out=out)  # Its own results may be replaced.
    (out / "results.json").write_text('{"eval_loss": 1.5}')
    with pytest.raises(hg.HeadgaugeError, match=r"results\.json, which headgauge did not write"):
        hg.ablate(model, IDS, out=out)


def test_variables_left_over_from_another_job_are_named(monkeypatch, command):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    left = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for name, value in (left | {"HEADGAUGE_JOIN_SECONDS": 0.2}).items():
        monkeypatch.setenv(name, str(value))
    status, _, error = command("ablate", "any")
    assert status == 2 and "waiting 0.2 s" in error and "unset both" in error


def test_two_runs_cannot_share_a_folder():
    with journal.exclusive(Path("out")), pytest.raises(hg.HeadgaugeError, match="Another run"):
        hg.ablate(tiny.build("gpt2"), IDS, out="out")


def launch(count, model, *options, doomed=None):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    shared |= {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    dying = "import os, headgauge.engine.engine as e; e.reduce_examples = lambda *a: os._exit(9); "
    arguments = [
        "probe",
        model,
        "--probe",
        "ids.npy",  # The same pieces of work as the data's.
        "--data",
        "ids.npy",
        "--batch-size",
        "2",
        "--out",
        "out",
        *options,
    ]
    workers = [
        subprocess.Popen(
            [
                sys.executable,
                "-c",
                dying * (rank == doomed) + "import headgauge.__main__",
                *arguments,
            ],
            env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(count)
    ]
    return [(worker.communicate(timeout=300)[0], worker.returncode) for worker in workers]


def test_workers_share_a_sweep_and_a_dead_one_leaves_the_journal(folders):
    np.save("ids.npy", IDS)
    expected = oracle.flat(hg.ablate(folders["gpt2"], IDS).ablation.delta)
    assert [status for _, status in launch(2, folders["gpt2"], "--json", doomed=1)] == [1, 9]
    assert len(Path("out/journal-0.jsonl").read_text().splitlines()) > 4
    (first, status), *others = launch(3, folders["gpt2"], "--json")
    assert status == 0 and others == [("", 0)] * 2
    results = json.loads(first)
    for section in (results["ablation"], results["probes"]["ids"]):
        np.testing.assert_allclose(oracle.flat(section["delta"]), expected, atol=1e-5)
        assert section["n_scored"] == 7 * 8


def test_workers_share_the_gradients_and_their_corrections(folders):
    np.save("ids.npy", IDS)
    alone = hg.ablate(folders["gpt2"], IDS, exact=4).ablation
    (first, status), _ = launch(2, folders["gpt2"], "--json", "--exact", "4")
    shared = json.loads(first)["ablation"]
    assert status == 0 and shared["n_exact"] == [row.tolist() for row in alone.n_exact]
    np.testing.assert_allclose(shared["high"], alone.high, atol=1e-4)
