import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg
from headgauge.engine import journal

IDS = torch.stack(tiny.token_rows([9] * 7))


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


@pytest.mark.parametrize("change", ["model", "data", "mode"])
def test_a_changed_run_never_reuses_the_journal(monkeypatch, change):
    model = tiny.build("gpt2")
    interrupted(monkeypatch, KeyboardInterrupt(), model, IDS)
    model.transformer.h[2].mlp.c_fc.bias.data[0] += change == "model"
    ids, mode = IDS.roll(int(change == "data"), 1), "mean" if change == "mode" else "zero"
    assert pieces_run(monkeypatch, model, ids, mode=mode)[0] == 12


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
        "ablate",
        model,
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
    for count in (2, 3):  # The first goes on from the journal.
        (first, status), *others = launch(count, folders["gpt2"], "--json")
        assert status == 0 and others == [("", 0)] * (count - 1)
        np.testing.assert_allclose(
            oracle.flat(json.loads(first)["ablation"]["delta"]), expected, atol=1e-5
        )
        shutil.rmtree("out")
