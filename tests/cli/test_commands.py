"""The commands as a user runs them: their files, their output and their exit status."""

import csv
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import headgauge as hg
from headgauge.report.command import command_line

QUICK = ("--batches", 1, "--batch-size", 3, "--seq-len", 12)


def test_an_audit_leaves_its_three_files_under_the_fixed_keys(command, folders):
    status, out, error = command("audit", folders["gpt2"], "--json", "--draws", 1, *QUICK)
    results, folder = json.loads(out), Path("headgauge-out/gpt2/audit")
    assert status == 0 and "12 heads" in error
    assert (
        results
        == json.loads((folder / "results.json").read_text())
        == hg.read_results(folder).to_dict()
    )
    assert (
        results["format"] == 1
        and {"geometry", "gauge", "ablation", "probes", "roles"} <= results.keys()
    )
    assert {"metric", "mode", "baseline", "delta", "low", "high", "n", "top"} <= results[
        "ablation"
    ].keys()
    rows = list(csv.DictReader((folder / "heads.csv").read_text().splitlines()))
    assert (rows[6]["head"], float(rows[6]["delta"])) == (
        "L1H2",
        results["ablation"]["delta"][1][2],
    )
    assert hg.read_results(folder).to_frame().shape == (12, len(rows[0]))


@pytest.mark.parametrize(
    "arguments",
    [
        ("audit", "t5", "--draws", 1, *QUICK),
        ("audit", "bert", "--skip-probe", "--draws", 1, *QUICK),
        ("audit", "vit", "--draws", 1),
        ("weights", "gpt2", "--fold-norms", "--composition"),
        ("gauge", "gpt2", "--kind", "value", "--kind", "norm", "--scale", 3, "--layers", "0,2"),
        ("gauge", "gpt2", "--canonical", "--save", "new"),
        ("ablate", "gpt2", "--heads", "L0H1,L1H1", "--together", "--no-bos", *QUICK),
        ("ablate", "distilbert", "--top", 2),
        ("probe", "gpt2", "--probe", "dup", "--marker", "stop=5", *QUICK),
        ("prune", "gpt2", "--fraction", 0.25, "--no-refit", "--save", "new"),
        ("compare", "gpt2", "bert"),
        ("explain", "gpt2", "L0H1", "L1H0", *QUICK),
    ],
    ids=lambda arguments: "-".join(map(str, arguments[:3])),
)
def test_each_command_fits_80_columns_and_says_how_to_repeat_it(command, folders, arguments):
    status, out, _ = command(*(folders.get(word, word) for word in arguments), "--out", "first")
    assert status == 0 and out.startswith("\nFindings") and "\x1b" not in out
    assert len(out.splitlines()) <= 45 and "─" not in out
    for text in (out, command("report", "first", "--verbose")[1]):
        assert max(map(len, text.partition("Next:")[0].splitlines())) <= 80
    first = hg.read_results("first")
    assert command(*command_line(first).split()[1:], "--out", "second", "--quiet") == (0, "", "")
    assert hg.read_results("second").to_frame().equals(first.to_frame())


def suggested(out):
    lines = [shlex.split(line)[1:] for line in out.partition("Next:\n")[2].splitlines()]
    return {line[0]: line for line in lines}


def test_the_suggested_commands_can_be_pasted(command, speaker):
    lines = suggested(command("ablate", speaker, *QUICK)[1])
    assert list(lines) == ["explain", "trace", "prune"]
    for line in lines.values():
        size = [] if "--batches" in line else ["--batches", 1]
        assert command(*line, *size, "--quiet") == (0, "", "")


@pytest.mark.parametrize("has_counterfactuals", [False, True])
def test_the_suggested_commands_keep_the_users_data_and_mode(command, speaker, has_counterfactuals):
    shutil.copytree(speaker, "pruned")
    rows = [
        {"prompt": f"{a} {rest}", "answer": a, "counterfactual": f"{b} {rest}"}
        for a, b in itertools.permutations(["good", "bad", "na"], 2)
        for rest in ("and the " * n for n in range(6, 10))
    ]
    table = pd.DataFrame(rows)
    table.iloc[:, : 3 if has_counterfactuals else 2].to_csv("my task.csv", index=False)
    lines = suggested(command("ablate", "pruned", "--data", "my task.csv", "--mode", "mean")[1])
    assert list(lines) == ["explain", *["trace"] * has_counterfactuals, "prune"]
    for name, line in lines.items():
        status, *printed = command(*line, "--out", name, "--quiet")
        assert (status, *printed) == (0, "", ""), printed
        assert hg.read_results(name).run.settings["data"] == "my task.csv"
    assert hg.read_results("explain").ablation.mode == "mean"
    table[:3].to_csv("few.csv", index=False)
    assert "prune" not in suggested(command("ablate", "pruned", "--data", "few.csv")[1])
    assert hg.read_results("prune").pruning.saved_to == "pruned-2"


def test_inspect_prints_the_proof_and_a_layout_to_paste(command, folders):
    status, out, _ = command("inspect", folders["t5"])
    assert status == 0 and "cross.L1" in out
    scope = {"hg": hg}
    exec(out.splitlines()[-1], scope)
    assert hg.attach(folders["t5"], architecture=scope["ARCHITECTURE"]).layout.startswith(
        "declared"
    )
    proof = json.loads(command("inspect", folders["gpt2"], "--json")[1])["layers"][0]["proof"]
    assert proof["error"] < proof["tolerance"] < proof["control"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("audit", "no/such/folder"), "Cannot load"),
        (("audit", "no/such/folder", "--data", "missing.txt"), "no file or folder missing.txt"),
        (("audit", "gpt2", "--ckpt", "a.pt", "--ckpt", "b.pt"), "--ckpt was given 2 times"),
        (("audit", "gpt2", "--data", "ids.npy"), "vocabulary"),
        (("audit", "gpt2", "--seq-len", 81), "80 tokens"),
        (("audit", "gpt2", "--out", "ids.npy/out"), "Cannot write"),
        (("audit", "gpt2", "--batches", 0), "above zero"),
        (("audit", "gpt2", "--device", "abacus"), "cannot be used"),
        (("ablate", "gpt2", "--together"), "--heads"),
        (("ablate", "vit"), "folder of images"),
        (("ablate", "gpt2", "--data", "heads.csv", "--out", "."), "overwrite"),
        (("probe", "gpt2", "--probe", "dupe"), "neither a file nor a probe"),
        (("probe", "gpt2", "--marker", "a=b"), "not a token id"),
        (("gauge", "gpt2", "--layers", 7), "L0 to L2"),
        (("gauge", "gpt2", "--save", "new", "--scale", 2, "--scale", 3), "--scale was given 2"),
        (("gauge", "bert", "--kind", "norm"), "no norm gauge"),
        (("report", "ids.npy"), "not a headgauge results file"),
    ],
)
def test_bad_input_gets_one_line_and_status_two(command, folders, arguments, message):
    np.save("ids.npy", np.full((2, 5), 200))
    Path("heads.csv").write_text("text\nthe good\n")
    status, out, error = command(*(folders.get(word, word) for word in arguments), "--quiet")
    assert (status, out) == (2, "") and message in error and error.count("\n") == 1


def test_an_interrupt_and_a_failed_check_have_their_own_status(command, monkeypatch):
    from headgauge.api import auditing
    from headgauge.errors import CheckFailed

    for failure, status in ((KeyboardInterrupt(), 130), (CheckFailed("off"), 1)):
        monkeypatch.setattr(auditing, "audit", Mock(side_effect=failure))
        assert command("audit", "any")[0] == status


def test_without_a_network_the_cause_is_named():
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    process = subprocess.run(
        [sys.executable, "-m", "headgauge", "weights", "some/model"],
        env=offline,
        capture_output=True,
        text=True,
    )
    assert (
        process.returncode == 2
        and "cannot be reached" in process.stderr
        and "Traceback" not in process.stderr
    )


def test_help_and_report_never_import_torch(folders):
    hg.measure_weights(folders["gpt2"], out="out")
    Path("out/report.html").unlink()
    for arguments in (["audit", "--help"], ["report", "out", "--figures", "pdf"]):
        code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
        out = subprocess.check_output(
            [sys.executable, "-c", f"{code}import headgauge.__main__", *arguments]
        )
        assert out.endswith(b"False\n")
    assert Path("out/report.html").exists() and Path("out/overlap.pdf").read_bytes().startswith(
        b"%PDF"
    )
