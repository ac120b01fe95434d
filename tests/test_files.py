"""No write loses a user's file, an input or another run's work, even if it fails halfway."""

import errno
import json
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import torch
import transformers

import headgauge as hg
from headgauge import files, folders
from headgauge.api import pruning
from headgauge.engine.scheduling.journal import Journal
from headgauge.report.results import Results

IDS = torch.stack(tiny.token_rows([9] * 6))
CUT = {"heads": "L0H0", "refit": False}


def everything(folder="."):
    """What lies under a folder, hidden or not: a file's bytes, or None for anything else."""
    paths = Path(folder).rglob("*")
    return {str(path): path.read_bytes() if path.is_file() else None for path in paths}


def save(folder, text):
    with folders.reserved(Path(folder)), folders.staged_folder(Path(folder)) as staging:
        (staging / "weights").write_text(text)


@pytest.fixture(scope="module")
def model():
    return hg.attach(tiny.build("gpt2", num_hidden_layers=1))


@pytest.fixture(scope="module")
def results(model):
    return hg.ablate(model, IDS)


@pytest.fixture
def calls(monkeypatch):
    """Stands in for `ablate` and `track`: a run leaves a file, and tells which folder it got."""
    outs = []

    def analysis(*_, out, **__):
        outs.append(out.as_posix())
        (out / "results.json").touch()

    for name in ("ablate", "track"):
        monkeypatch.setitem(vars(hg), name, analysis)
    return outs


def test_two_models_of_one_name_keep_their_own_results(command):
    for seed, run in enumerate(("run-a", "run-b")):
        tiny.build("gpt2", seed, num_hidden_layers=1).save_pretrained(f"{run}/final")
        assert command("weights", f"{run}/final", "--quiet")[0] == 0
    kept = {str(p.parent): hg.read_results(p).run.model for p in Path().rglob("results.json")}
    assert kept == {
        "headgauge-out/final/weights": "run-a/final",
        "headgauge-out/final/weights-2": "run-b/final",
    }


def test_a_default_folder_goes_with_the_inputs(command, calls):
    Path("m").mkdir()
    Path("pictures/cats").mkdir(parents=True)
    for name in ("m/model.safetensors", "pictures/cats/1.png", "a.txt"):
        Path(name).write_text("first")

    def folder_of(*arguments):
        assert command(*arguments, "--quiet")[0] == 0
        return calls[-1].removeprefix("headgauge-out/m/")

    assert folder_of("ablate", "m", "--data", "a.txt") == "ablate"
    assert folder_of("ablate", "m", "--data", "a.txt", "--mode", "mean") == "ablate-2"
    assert folder_of("ablate", "m", "--data", "pictures") == "ablate-3"
    assert folder_of("track", "m") == "track"
    Path("m/train.log").write_text("A log is no input.")
    assert folder_of("ablate", Path("m").resolve(), "--data", "./a.txt", "--verbose") == "ablate"
    Path("pictures/cats/1.png").write_text("another picture")
    assert folder_of("ablate", "m", "--data", "pictures") == "ablate-4"
    Path("m/model.safetensors").write_text("trained further")
    assert folder_of("ablate", "m", "--data", "a.txt") == "ablate-5"
    assert folder_of("track", "m") == "track"


def test_an_interrupted_run_goes_on_in_its_own_default_folder(command, monkeypatch, model):
    model.module.save_pretrained("m")
    np.save("ids.npy", IDS)
    arguments = ("ablate", "m", "--data", "ids.npy")
    with monkeypatch.context() as patch:
        patch.setattr(Results, "save", Mock(side_effect=KeyboardInterrupt))
        assert command(*arguments)[0] == 130
    assert command(*arguments, "--heads", "L0H1", "--quiet")[0] == 0
    assert "Going on from the journal in headgauge-out/m/ablate." in command(*arguments)[2]


def test_a_refused_run_leaves_nothing(command):
    assert command("ablate", "m", "--data", "missing.txt")[0] == 2
    assert not everything()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.json", '{"mine": {"format": 1, "run": 2}}'),
        ("heads.csv", "a,b"),
        ("report.html", "<title>My notes on headgauge</title>"),
        ("heads.csv", Path("nowhere")),
    ],
)
def test_saved_results_replace_no_file_of_the_users(results, name, content):
    Path("out").mkdir()
    if isinstance(content, Path):
        Path("out", name).symlink_to(content)
    else:
        Path("out", name).write_text(content)
    before = everything()
    with pytest.raises(hg.HeadgaugeError, match=f"{name}, which headgauge did not write"):
        results.save("out")
    assert everything() == before


@pytest.mark.parametrize("name", ["report.html", "map.png", "map.svg", "map.pdf"])
def test_a_report_replaces_its_own_files_and_no_others(command, monkeypatch, results, name):
    from headgauge.report import figures, page

    only_the_map = {"map": figures.available(results)["map"]}
    monkeypatch.setattr(figures, "available", lambda _: only_the_map)
    monkeypatch.setattr(page, "available", lambda _: only_the_map)
    Path("results.json").write_text(results.to_json())
    arguments = ["report", ".", "--out", "paper", "--quiet"]
    if name != "report.html":
        arguments += ["--figures", name[-3:]]
    assert command(*arguments)[0] == command(*arguments)[0] == 0
    Path("paper", name).write_text("my own")
    before = everything()
    status, _, error = command(*arguments)
    assert status == 2 and f"{name}, which headgauge did not write" in error
    assert everything() == before


@pytest.mark.parametrize(
    "add",
    [
        lambda: Path("p/data").symlink_to(Path.cwd()),
        lambda: Path("p/broken").symlink_to("nowhere"),
        lambda: Path("p/empty").mkdir(),
        lambda: os.mkfifo("p/pipe"),
        lambda: (Path("p/deep").mkdir(), Path("p/deep/headgauge-files.json").touch()),
        lambda: (Path("p/weights").rename("moved"), Path("p/weights").symlink_to("../moved")),
    ],
    ids=["link", "broken link", "folder", "pipe", "namesake", "link to the same"],
)
def test_whatever_a_user_adds_to_a_saved_folder_keeps_it_from_being_replaced(add):
    save("p", "first")
    save("p", "second")
    assert everything().keys() == {"p", "p/weights", "p/headgauge-files.json"}
    add()
    with pytest.raises(hg.HeadgaugeError, match="already holds something else"):
        save("p", "third")
    assert Path("p/weights").read_text() == "second"


def test_a_save_never_replaces_its_source_however_that_was_given(model, make_tokenizer):
    hg.prune(model, save="p", tokenizer=make_tokenizer(), **CUT)
    Path("link").symlink_to("p")
    Path("net.py").write_text("import tiny\nbuild = lambda: tiny.HomeMade((3,))")
    hg.prune("net.py:build", save="q", **CUT)
    before = everything("p") | everything("q")
    stock = transformers.AutoModelForCausalLM.from_pretrained("p", trust_remote_code=True)
    for source, options in (
        ("link", {"save": "p"}),
        (Path("p"), {"save": "link"}),
        (stock, {"save": "p"}),
        (torch.nn.Sequential(stock), {"save": "p"}),
        (model, {"save": "p", "tokenizer": "p"}),
        (hg.load("net.py:build", ckpt="q/model.safetensors"), {"save": "q"}),
        (hg.attach("net.py:build", ckpt="q/model.safetensors"), {"save": "q"}),
    ):
        with pytest.raises(hg.HeadgaugeError, match="would overwrite its source"):
            hg.prune(source, heads="L0H1", refit=False, **options)
        with pytest.raises(hg.HeadgaugeError, match="would overwrite its source"):
            hg.regauge(source, **options)
    assert everything("p") | everything("q") == before


def test_a_save_never_replaces_the_base_of_an_adapter(model):
    peft = pytest.importorskip("peft")
    hg.regauge(model, save="base")
    settings = peft.LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True)
    peft.get_peft_model(hg.load("base"), settings).save_pretrained("adapter")
    with pytest.raises(hg.HeadgaugeError, match="would overwrite its source"):
        hg.prune("adapter", save="base", **CUT)


def test_two_runs_cannot_save_into_one_folder(model, monkeypatch):
    def second_run(*_):
        hg.regauge(model, save=Path("p").resolve())

    monkeypatch.setattr(pruning, "make_pruned", second_run)
    with pytest.raises(hg.HeadgaugeError, match="Another run will save to"):
        hg.prune(model, save="p", **CUT)
    assert not everything()


@pytest.mark.parametrize(
    ("folder", "message"), [(".", "current one"), (os.fsdecode(b"caf\xe9"), "not in UTF-8")]
)
def test_a_folder_that_could_not_be_put_in_place_is_refused_before_loading(folder, message):
    with pytest.raises(hg.HeadgaugeError, match=message):
        hg.prune("no/such/model", save=folder, **CUT)


@pytest.mark.parametrize("moment", ["writing", "before", "between", "after"])
@pytest.mark.parametrize("stop", ["interrupt", "kill"])
def test_a_save_that_is_stopped_leaves_one_whole_model_and_no_copy(monkeypatch, stop, moment):
    save("work/p", "old")
    owner, name, done_first = {
        "writing": (folders, "_manifest_of", True),
        "before": (Path, "rename", False),
        "between": (Path, "replace", False),
        "after": (Path, "replace", True),
    }[moment]
    original = getattr(owner, name)

    def stopping(path, *arguments):
        if moment == "writing" and ".headgauge" not in str(path):
            return original(path)
        if done_first:
            original(path, *arguments)
        patch.undo()
        shutil.copytree("work", "killed")  # A kill leaves the disk as it is now, and no lock held.
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, stopping)
        save("work/p", "new")
    place = "work"
    if stop == "kill":
        place = "killed"
        assert any(Path(place).glob(".headgauge-*/*/p/weights"))
        with folders.reserved(Path(place, "p")):
            pass
    assert os.listdir(place) == ["p"]  # noqa: PTH208
    assert Path(place, "p/weights").read_text() == ("new" if moment == "after" else "old")
    save(f"{place}/p", "It is whole, so it may be replaced.")


def test_the_scratch_folder_of_a_live_run_is_left_alone():
    with folders.staged_folder(Path("p")) as staging:
        (staging / "weights").write_text("first")
        save("q", "second")
    assert [Path(name, "weights").read_text() for name in "pq"] == ["first", "second"]


@contextmanager
def room_for(n_bytes):
    """Makes the system refuse a larger file, as a full disk would. Python ignores the signal."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_named_and_what_was_there_stays(model, results, make_tokenizer):
    save("p", "old")
    results.save("out")
    journal, tokenizer = Journal(Path("out"), "run"), make_tokenizer()

    def save_tokenizer():
        with folders.staged_folder(Path("p")) as staging:
            tokenizer.backend_tokenizer.save(str(staging / "tokenizer.json"))

    other = hg.measure_weights(model)
    before = everything()
    for write, n_bytes in (
        (lambda: hg.prune(model, save="p", **CUT), 9000),
        (save_tokenizer, 500),
        (lambda: other.save("out"), len(other.to_json()) + 1),
        (lambda: journal.stored("stage", lambda: torch.ones(9000)), 9000),
    ):
        message = rf"Cannot write to [^.]*(\.pt)?: {os.strerror(errno.EFBIG)}\.$"
        with room_for(n_bytes), pytest.raises(hg.HeadgaugeError, match=message):
            write()
    del before["out/journal-0.jsonl"]
    assert everything().keys() - before.keys() == {"out/journal-0.jsonl"}
    assert before.items() <= everything().items()


def test_an_error_that_is_not_the_disks_stays_what_it_is():
    with pytest.raises(RuntimeError, match="shape"), files.replacing(Path("a")):
        raise RuntimeError("The shape is wrong.")


@pytest.mark.parametrize("damage", ["none", "cut", "changed", "lost"])
def test_a_damaged_stage_is_done_again(damage):
    Journal(Path(), "run").stored("stage", lambda: torch.full((99,), 7, dtype=torch.uint8))
    (path,) = Path().glob("journal-*.pt")
    content = path.read_bytes()
    path.unlink()
    if damage != "lost":
        changed = content.replace(bytes([7] * 99), bytes([8] * 99))
        path.write_bytes({"none": content, "cut": content[:100], "changed": changed}[damage])
    stage = Journal(Path(), "run").stored("stage", lambda: torch.zeros(99))
    assert stage.tolist() == [7 if damage == "none" else 0] * 99


def test_a_name_that_is_no_utf8_reaches_every_file(model, command):
    name = os.fsdecode(b"caf\xe9")
    np.save(f"{name}.npy", IDS)
    hg.ablate(model, f"{name}.npy", out=name)
    settings = json.loads(Path(name, "results.json").read_bytes())["run"]["settings"]
    assert np.array_equal(np.load(settings["data"]), IDS)
    assert r"caf\xe9.npy" in Path(name, "report.html").read_text(encoding="utf-8")
    assert command("report", name)[0] == 0
