"""The interface as an editor, a type checker and a reader of messages meet it."""

import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import headgauge as hg

PROGRAM = Path(__file__).with_name("typed_program.py").read_text()
FUNCTIONS = [name for name in hg.__all__ if name.islower()]


@pytest.mark.parametrize("name", hg.__all__)
def test_every_export_can_be_imported(name):
    assert getattr(hg, name).__name__ == name


def test_a_script_passes_strict_mypy_and_fails_it_with_a_misspelt_option():
    pytest.importorskip("mypy")
    assert all(f"hg.{name}(" in PROGRAM for name in FUNCTIONS)
    slips = {"batch_size=": "bach_size=", 'mode="mean"': 'mode="meen"', "ckpt_b=": "ckpt="}
    slips["hg.read_results"] = "hg.read_result"
    wrong = PROGRAM
    for right, slip in slips.items():
        wrong = wrong.replace(right, slip)
    Path("right.py").write_text(PROGRAM)
    Path("wrong.py").write_text(wrong)
    # As for an installed package, nothing is reported from inside headgauge.
    arguments = ["--strict", "--follow-imports=silent", "right.py", "wrong.py"]
    Path("mypy.ini").write_text(
        "[mypy]\n[mypy-transformers.*,timm.*,datasets.*]\nfollow_imports=skip"
    )
    environment = os.environ | {"MYPYPATH": str(Path(hg.__file__).parents[1])}
    process = subprocess.run(
        [sys.executable, "-m", "mypy", *arguments], capture_output=True, text=True, env=environment
    )
    errors = re.findall(r"^(\S+):(\d+): error", process.stdout, re.MULTILINE)
    lines = [wrong[: wrong.index(slip)].count("\n") + 1 for slip in slips.values()]
    assert errors == [("wrong.py", str(line)) for line in sorted(lines)], process.stdout


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "read_results"])
def test_every_option_is_described_and_an_unknown_one_is_refused_first(name):
    function = getattr(hg, name)
    parameters = inspect.signature(function).parameters.values()
    described = re.findall(r"^    (\w+)(?:=False)?: \S", function.__doc__, re.MULTILINE)
    assert {p.name for p in parameters if p.default is not p.empty} | {"dtype"} <= {*described}
    needed = [
        "no such model" for p in parameters if p.kind != p.VAR_KEYWORD and p.default is p.empty
    ]
    with pytest.raises(
        hg.HeadgaugeError, match=f"devise= is not an option of {name}.*mean device="
    ):
        function(*needed, devise="cpu").__enter__()


def test_an_option_that_does_not_apply_is_refused(command):
    with pytest.raises(hg.HeadgaugeError, match="batches= does not apply to compare"):
        hg.compare("a", "b", batches=2)
    status, _, error = command("gauge", "any", "--save", "new", "--seq-len", 8)
    assert status == 2 and "--seq-len does not apply" in error


def test_one_error_speaks_python_in_python_and_flags_on_the_command_line(command):
    with pytest.raises(
        hg.HeadgaugeError, match=r"^together=True and keep_only=True need .* heads="
    ):
        hg.ablate(tiny.uneven(), together=True)
    assert "--together and --keep-only need" in command("ablate", "any", "--together")[2]


def test_no_message_outside_the_command_line_spells_a_flag_itself():
    root = Path(hg.__file__).parent
    for path in (path for path in root.rglob("*.py") if path.parent.name != "cli"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
        assert not [t for t in texts if re.search(r"(^|\s)--(?!no-$)[a-z]", str(t))], path
