"""Writes the files of results, which replace nothing but earlier results."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from headgauge.errors import HeadgaugeError
from headgauge.files import check_writable, replacing, writing
from headgauge.spelling import option

FILE_NAMES = ("results.json", "heads.csv", "report.html")
FIGURE_MARK = "Drawn by headgauge"  # In a figure's metadata.

# What shows that headgauge wrote a file, also after a formatter or a spreadsheet saved it again.
_MARKS = {
    ".json": rb'\A\W*("format":\s*\d+,\s*"run":|"written_by":\s*"headgauge")',
    ".csv": rb"\A\W*head\W+stack\W+layer",
    ".html": rb"(?s)\A.{0,4096}?<title>[^<]*:\s+headgauge\s+\w+\s*</title>",
    **dict.fromkeys((".png", ".svg", ".pdf"), FIGURE_MARK.encode()),
}
_MOST_BYTES = 1 << 24  # A PDF has its metadata near the end.


def save_files(folder: Path, contents: Mapping[str, bytes], inputs: Iterable[Path] = ()) -> None:
    """Writes the `contents` of files, by name. None is replaced until all are on the disk."""
    check_results_folder(folder, contents, inputs)
    with writing(folder), ExitStack() as stack:
        for name, content in contents.items():
            stack.enter_context(replacing(folder / name)).write_bytes(content)


def check_results_folder(folder: Path, names: Iterable[str], inputs: Iterable[Path]) -> None:
    """Refuses a folder in which files of these `names` would replace anything but our own.

    Our own files are safe too, if they are among the `inputs`.
    """
    check_writable(folder)
    input_files = list(filter(os.path.isfile, inputs))
    for path in filter(os.path.lexists, (folder / name for name in names)):
        if not _is_ours(path):
            reason = "headgauge did not write"
        elif any(map(path.samefile, input_files)):
            reason = "is an input"
        else:
            continue
        raise HeadgaugeError(
            f"The results would overwrite {path}, which {reason}; choose another {option('out')}."
        )


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with writing(path), path.open("rb") as file:
        return bool(re.search(_MARKS[path.suffix], file.read(_MOST_BYTES)))
