"""The command line that repeats a run."""

import shlex
from typing import Any

from headgauge.results.results import Results

_FLAGS = {"probes": "probe", "markers": "marker", "model_args": "model-arg"}
_ON_BY_DEFAULT = ("bos", "refit")


def command_line(results: Results) -> str:
    """What was passed as a Python object appears as its `<Kind>`."""
    run = results.run
    words = ["headgauge", run.command, run.model]
    words += [results.comparison.model_b] if results.comparison else []
    for key, value in run.settings.items():
        flag = _FLAGS.get(key, key.replace("_", "-"))
        if isinstance(value, bool):
            if value != (key in _ON_BY_DEFAULT):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        for item in _items(key, value):
            words += [f"--{flag}", str(item)]
    return shlex.join(words)


def _items(key: str, value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list | tuple):
        return [",".join(map(str, value))] if key in ("heads", "layers") else list(value)
    return [] if value is None else [value]
