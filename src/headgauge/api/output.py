"""Checks that a folder can take a run's results without losing any of the user's files."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headgauge.errors import HeadgaugeError
from headgauge.files import check_writable, writing
from headgauge.report.results import FILE_NAMES
from headgauge.spelling import option

# How each of the `FILE_NAMES` begins if headgauge wrote it, also after a formatter or a
# spreadsheet has saved it again.
_BEGINNINGS = (rb'"format":\s*\d+,\s*"run":', rb"head\W+stack\W+layer", rb"<title>[^<]*headgauge")
_MOST_PATHS = 99  # A longer list holds examples, and looking each up on disk would be slow.


def check_output(folder: Path, options: Mapping[str, Any]) -> None:
    """Refuses a folder in which the results would replace anything but earlier results.

    Earlier results are safe from that too, if one of the `options` names them as an input.
    """
    check_writable(folder)
    input_files = _files_named_in(options)
    for name, beginning in zip(FILE_NAMES, _BEGINNINGS, strict=True):
        path = folder / name
        if not path.exists():
            continue
        with writing(path), path.open("rb") as file:
            is_ours = re.search(beginning, file.read(4096))
        if not is_ours or path.resolve() in input_files:
            reason = "is an input" if is_ours else "headgauge did not write"
            raise HeadgaugeError(
                f"The results would overwrite {path}, which {reason}; choose another "
                f"{option('out')}."
            )


def _files_named_in(options: Mapping[str, Any]) -> set[Path]:
    files = set()
    for value in options.values():
        may_list_paths = isinstance(value, list | tuple) and len(value) <= _MOST_PATHS
        for item in value if may_list_paths else [value]:
            # Unlike `Path.is_file`, this does not raise on a text that is too long for a path.
            if isinstance(item, str | os.PathLike) and os.path.isfile(item):  # noqa: PTH113
                files.add(Path(item).resolve())
    return files
