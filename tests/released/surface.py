"""The public interface as a set of facts, one on each line, so that releases can be compared.

PYTHONPATH=tests python -m released.surface VERSION    # Once, when VERSION is released.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import sys
import tempfile
import typing
from pathlib import Path

from typer.testing import CliRunner

import headgauge as hg
from headgauge.cli.commands import app


def _arguments(name, function):
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        if given.kind is given.VAR_KEYWORD:
            (options,) = typing.get_args(given.annotation)
            yield from (f"option {name} {option}" for option in options.__annotations__)
        else:
            where = "keyword" if given.kind is given.KEYWORD_ONLY else place
            default = "" if given.default is given.empty else f"={given.default!r}"
            yield f"argument {name} {where} {given.name}{default}"


def _members(name, kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    yield from (f"field {name} {field.name}" for field in fields)
    for member in dir(kind):
        value = inspect.getattr_static(kind, member)
        if isinstance(value, property):
            yield f"field {name} {member}"
        elif inspect.isfunction(value) and not member.startswith("_"):
            yield from _arguments(f"{name}.{member}", value)


def python():
    for name in hg.__all__:
        yield f"export {name}"
        value = getattr(hg, name)
        if inspect.isfunction(value):
            yield from _arguments(name, value)
        elif inspect.isclass(value):
            yield from _members(name, value)


def command_line():
    def described(*command):
        return CliRunner().invoke(app, [*command, "--help"], prog_name="headgauge").output

    for command in ["", *re.findall(r"^  (\w+)", described().partition("Commands:")[2], re.M)]:
        text = described(*command.split())
        yield f"command {text.splitlines()[0].removeprefix('Usage: ')}"
        for flag, value in re.findall(r"^  (--[\w-]+)( \S)?", text, re.M):
            yield f"flag {command or 'headgauge'} {flag}{' VALUE' * bool(value)}"


def _keys(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")


def files(results):
    for name, found in results.items():
        folder = found.save(name).parent
        content = json.loads((folder / "results.json").read_text())
        yield from (f"key {key}" for key in _keys(content, found.run.command))
        header = (folder / "heads.csv").read_text().splitlines()[0]
        yield from (f"column {found.run.command} {column}" for column in header.split(","))


def program_of(version):
    return importlib.import_module(f"released.program_{version.replace('.', '_')}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        results, numbers = program_of(sys.argv[1]).run()
        facts = sorted({*python(), *command_line(), *files(results)})
    fixtures = Path(__file__).parents[1] / "fixtures"
    with (fixtures / f"interface-{sys.argv[1]}.txt").open("x") as file:
        file.write("\n".join(facts) + "\n")
    with (fixtures / f"numbers-{sys.argv[1]}.json").open("x") as file:
        file.write(json.dumps(numbers) + "\n")
