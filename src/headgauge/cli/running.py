"""Calls the Python function behind an analysis command, and prints its results."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import headgauge
from headgauge.cli.flags import as_arguments

if TYPE_CHECKING:
    from headgauge.report.results import Results


def run(
    function_name: str,
    command: str,
    *positional: str,
    flag_values: dict[str, Any],
    **extra_arguments: Any,
) -> None:
    """Calls a public function with the `positional` arguments, of which the first is the model."""
    arguments = as_arguments(flag_values) | extra_arguments
    with _results_folder(command, positional, arguments) as out, redirect_stdout(sys.stderr):
        # A model's own prints go to standard error, where they cannot spoil --json.
        function: Callable[..., Any] = getattr(headgauge, function_name)
        arguments |= {"out": out, "progress": not flag_values["quiet"], "distributed": True}
        returned = function(*positional, **arguments)
    # A function that makes a new model returns that model and the results.
    results = returned[1] if isinstance(returned, tuple) else returned
    if _is_first_process():
        print_results(results, out, flag_values)


def _results_folder(
    command: str, positional: Sequence[str], arguments: dict[str, Any]
) -> AbstractContextManager[Path]:
    from headgauge.cli.default_folder import default_folder

    out = arguments.get("out")
    return nullcontext(Path(out)) if out else default_folder(command, positional, arguments)


def _is_first_process() -> bool:
    """Returns False in the further processes of torchrun, which would print the same again."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def print_results(results: "Results", out: Path, flag_values: dict[str, Any]) -> None:
    """Prints the results as JSON, as a summary or not at all, as the flags ask."""
    if flag_values["json"]:
        sys.stdout.write(results.to_json())
    elif not flag_values["quiet"]:
        from headgauge.report import terminal

        terminal.show(results, verbose=flag_values["verbose"], report=out / "report.html")
