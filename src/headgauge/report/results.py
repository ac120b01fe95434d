"""Defines the results that users receive, which can save and draw themselves, and reads them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from headgauge.errors import HeadgaugeError, first_line
from headgauge.files import PathLike, utf8_bytes
from headgauge.report.figures import figure
from headgauge.report.findings import findings
from headgauge.report.page import html, notebook
from headgauge.report.saving import FILE_NAMES, save_files
from headgauge.results.codec import decode
from headgauge.results.flat import scalars, to_csv, to_frame
from headgauge.results.results import FORMAT, Sections

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Results(Sections):
    """Holds a field for each section of `results.json`. A section that did not run is None."""

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row for each head, with a column for everything measured on it."""
        return to_frame(self)

    def scalars(self) -> dict[str, float]:
        """Returns every single number under a name such as `induction/L1H2`, for a log."""
        return scalars(self)

    def save(self, folder: PathLike) -> Path:
        """Writes `results.json`, `heads.csv` and `report.html`, and returns the report's path.

        They replace earlier results, and never a file of your own.
        """
        texts = self.to_json(), to_csv(self), html(self)
        save_files(Path(folder), dict(zip(FILE_NAMES, map(utf8_bytes, texts), strict=True)))
        return Path(folder, FILE_NAMES[-1])

    def plot(
        self, name: str | None = None, *, measure: str | None = None, ax: "Axes | None" = None
    ) -> "Figure":
        """Draws one chart, by default the main one, and returns its Matplotlib figure.

        `measure` is the column of `heads.csv` that a map or a series shows. With `ax`, the chart is
        drawn there. The error for an unknown `name` lists the charts that these results have.
        """
        return figure(self, name, measure, ax)

    def _repr_html_(self) -> str:
        return notebook(self)

    def __repr__(self) -> str:
        lines = [f"{self.run.command} of {self.run.model}"]
        for sentences in findings(self).values():
            lines += sentences
        return "\n".join(lines)


def results_file(path: PathLike) -> Path:
    """Returns `path` itself or, for a folder, the `results.json` in it."""
    return Path(path, FILE_NAMES[0]) if Path(path).is_dir() else Path(path)


def read_results(path: PathLike) -> Results:
    """Opens a `results.json`, or the folder that holds one, without torch or the model."""
    file = results_file(path)
    try:
        content = json.loads(file.read_text(encoding="utf-8-sig"))
        if content["format"] > FORMAT:
            raise HeadgaugeError(
                f"{file} has format {content['format']}, and this version reads up to {FORMAT}; "
                "upgrade headgauge."
            )
        return decode(Results, content)
    except OSError as error:
        raise HeadgaugeError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise HeadgaugeError(
            f"{file} is not a headgauge results file ({first_line(error)})."
        ) from error
