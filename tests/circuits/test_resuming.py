"""`trace` and `explain` go on after a kill, and give what an unbroken run gives."""

from functools import partial
from pathlib import Path

import pytest
import tiny
from circuits.test_trace import task

import headgauge as hg
from headgauge.circuits import explain, learning, position_patches
from headgauge.circuits.bench import Bench
from headgauge.engine.scheduling import folding


def resumed(monkeypatch, run, owner, name, killed_at):
    """Kills `run` at one call of a function, and counts the calls that then remain."""
    original, calls, fatal = getattr(owner, name), [], None

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == fatal:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    monkeypatch.setattr(folding, "_SECONDS_BETWEEN_SAVES", 0)
    unbroken, n_calls = run().to_dict(), len(calls)
    calls, fatal = [], killed_at
    with pytest.raises(KeyboardInterrupt):
        run(out="out")
    left = hg.read_results("out") if Path("out/results.json").exists() else None
    calls, fatal = [], None
    results = run(out="out").to_dict()
    assert results | {"run": None} == unbroken | {"run": None}
    assert not list(Path("out").glob("journal*"))
    return n_calls - len(calls), left


@pytest.mark.parametrize(
    ("owner", "name", "killed_at", "n_saved", "leaves_the_circuit"),
    [
        (learning._Learner, "step", 4, 3, False),
        (Bench, "with_one_patched", 1, 0, False),
        (position_patches, "_exact_changes", 3, 2, True),
    ],
)
def test_a_trace(owner, name, killed_at, n_saved, leaves_the_circuit, monkeypatch, make_tokenizer):
    model = hg.attach(tiny.build("gpt2"), tokenizer=make_tokenizer())
    run = partial(hg.trace, model, task(), edges=2, steps=6)
    saved, left = resumed(monkeypatch, run, owner, name, killed_at)
    assert saved == n_saved and bool(left) == leaves_the_circuit
    if left:
        assert left.circuit.faithfulness and "repeat it" in left.skipped["by_position"]


@pytest.mark.parametrize(("name", "killed_at"), [("_ablate_each", 2), ("_from_closeups", 4)])
def test_an_explanation(name, killed_at, monkeypatch):
    rows = tiny.token_rows([30] * 40)
    run = partial(hg.explain, tiny.build("gpt2"), ["L1H2", "L0H0"], rows, examples=2)
    assert resumed(monkeypatch, run, explain, name, killed_at)[0] == killed_at - 1
