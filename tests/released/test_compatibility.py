"""A program written against a release must keep working in every later one."""

import functools
import json
import re
from pathlib import Path

import pytest
import tiny
from packaging.version import Version
from released import surface

import headgauge as hg

FIXTURES = Path(__file__).parents[1] / "fixtures"

# Release 0.1.0 took these and never used them. They are refused, so that nobody relies on them.
NEVER_APPLIED = {"option compare ckpt"} | {
    f"option {function} {option}"
    for function in ("compare", "regauge")
    for option in (
        "batches",
        "batch_size",
        "seq_len",
        "text_column",
        "label_column",
        "labels",
        "bos",
    )
}

# These are what the race estimated and what pruning chose in release 0.1.0. No other route leads to
# them, and a better method may change them.
WITHOUT_ORACLE = {"race", "removed", "pruned"}
RELEASES = sorted(path.stem.removeprefix("numbers-") for path in FIXTURES.glob("numbers-*.json"))


def without_braces(fact):
    return re.sub(r"[{}]|\.{3}", "", fact)


@pytest.fixture
def old_rows(monkeypatch):
    """Takes the changelog's steps by which a program gets the rows that it got before 0.3.0."""
    ablate, trace = hg.ablate, hg.trace

    @functools.wraps(ablate)
    def on_the_first_rows(model, data, **options):
        if "batches" in options:
            data = data[: options["batches"] * options.get("batch_size", 8)]
        return ablate(model, data, **options)

    @functools.wraps(trace)
    def on_halves(model, data, **options):
        half = (len(data) + 1) // 2
        return trace(model, data[:half], eval_data=data[half:], **options)

    monkeypatch.setattr(hg, "ablate", on_the_first_rows)
    monkeypatch.setattr(hg, "trace", on_halves)


@pytest.mark.usefixtures("old_rows")
@pytest.mark.parametrize("version", RELEASES)
def test_a_release_keeps_its_names_and_its_program_gives_its_numbers(version):
    results, numbers = surface.program_of(version).run()
    facts = {*surface.python(), *surface.command_line(), *surface.files(results)}

    released = (FIXTURES / f"interface-{version}.txt").read_text().splitlines()
    # Older versions of typer write an argument without braces.
    lost = {*map(without_braces, {*released} - NEVER_APPLIED)} - {*map(without_braces, facts)}
    assert sorted(lost) == []
    for name, expected in json.loads((FIXTURES / f"numbers-{version}.json").read_text()).items():
        if name == "layers":
            assert numbers[name] == expected
        elif name not in WITHOUT_ORACLE:
            assert numbers[name] == pytest.approx(expected, abs=2e-4), name


def test_the_version_is_later_than_every_release_and_heads_the_changelog():
    assert Version(hg.__version__) > max(map(Version, RELEASES))
    changelog = (FIXTURES.parents[1] / "CHANGELOG.md").read_text()
    assert re.findall(r"^## (\S+)", changelog, re.M)[0] == hg.__version__


def test_an_attached_model_keeps_its_public_members():
    attached = hg.attach(model := tiny.uneven())
    assert attached.module is model and attached.weights(1).W_V.shape == (5, 20, 6)
    assert [layer.present for layer in attached.layers] == [[0, 1, 2], [0, 1, 2, 3, 4], [0, 1]]
    assert all(isinstance(stack, hg.Architecture) for stack in attached.architecture)
