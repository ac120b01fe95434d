"""Calls the Python function behind an analysis command, and prints its results."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import headgauge
from headgauge.cli.flags import as_arguments

if TYPE_CHECKING:
    from headgauge.report.results import Results


def default_folder(model: str, command: str) -> Path:
    """Returns `headgauge-out/MODEL/COMMAND`, with the model's name made safe for a folder."""
    # Unlike `Path.exists`, this does not raise on a name that is too long to be a path.
    is_path = os.path.exists(model)  # noqa: PTH110
    name = Path(model).resolve().name if is_path else model
    safe_name = re.sub(r"[^\w.-]+", "--", name).strip(".-")[-120:]
    return Path("headgauge-out", safe_name or "model", command)


def run(
    function_name: str,
    command: str,
    *positional: str,
    flag_values: dict[str, Any],
    **extra_arguments: Any,
) -> None:
    """Calls a public function with the `positional` arguments, of which the first is the model."""
    arguments = as_arguments(flag_values) | extra_arguments
    out = arguments.setdefault("out", default_folder(positional[0], command))
    with redirect_stdout(sys.stderr):  # A model's own prints must not spoil --json.
        function: Callable[..., Any] = getattr(headgauge, function_name)
        returned = function(
            *positional, progress=not flag_values["quiet"], distributed=True, **arguments
        )
    # A function that makes a new model returns that model and the results.
    results = returned[1] if isinstance(returned, tuple) else returned
    if _is_first_process():
        print_results(results, Path(out), flag_values)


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
