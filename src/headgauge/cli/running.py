"""What every analysis command does around its Python function."""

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
    name = Path(model).resolve().name if os.path.exists(model) else model  # noqa: PTH110
    return Path(
        "headgauge-out", re.sub(r"[^\w.-]+", "--", name).strip(".-")[-120:] or "model", command
    )


def run(function: str, command: str, *models: str, values: dict[str, Any], **more: Any) -> None:
    arguments = as_arguments(values) | more
    out = arguments.setdefault("out", default_folder(models[0], command))
    with redirect_stdout(sys.stderr):  # A model's own prints must not spoil --json.
        call: Callable[..., Any] = getattr(headgauge, function)
        returned = call(*models, progress=not values["quiet"], distributed=True, **arguments)
    results = returned[1] if isinstance(returned, tuple) else returned
    if os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1":
        present(results, Path(out), values)


def present(results: "Results", out: Path, values: dict[str, Any]) -> None:
    if values["json"]:
        sys.stdout.write(results.to_json())
    elif not values["quiet"]:
        from headgauge.report import terminal

        terminal.show(results, verbose=values["verbose"], report=out / "report.html")
