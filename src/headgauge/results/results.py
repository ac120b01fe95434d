"""The results of a run, and their file format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headgauge.errors import HeadgaugeError, cause
from headgauge.files import PathLike, write_text
from headgauge.results.ablation import Ablation
from headgauge.results.codec import Record, decode, encode
from headgauge.results.comparison import Comparison
from headgauge.results.gauge import GaugeSweep, Regauging
from headgauge.results.geometry import Geometry
from headgauge.results.layers import Layer, PerLayer
from headgauge.results.probes import PatternExample, Probe, RoleEvidence, Roles
from headgauge.results.pruning import Pruning

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FORMAT = 1
FILE_NAMES = ("results.json", "heads.csv", "report.html")


@dataclass(frozen=True, kw_only=True, eq=False)
class DataInfo(Record):
    description: str
    fingerprint: str
    n_examples: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Run(Record):
    """What it takes to judge a run and to repeat it."""

    command: str
    model: str
    task: str
    layout: str
    device: str
    dtype: str
    seed: int
    versions: dict[str, str]
    settings: dict[str, Any]
    seconds: dict[str, float]
    revision: str | None = None
    step: int | None = None  # Of training, where the checkpoint gives it.
    random_weights: bool = False
    data: DataInfo | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Results(Record):
    """A section that did not run is None; `skipped` says why, where it was asked for."""

    run: Run
    layers: tuple[Layer, ...]
    geometry: Geometry | None = None
    gauge: GaugeSweep | None = None
    regauging: Regauging | None = None
    ablation: Ablation | None = None
    probes: dict[str, Probe] | None = None
    patterns: dict[str, PerLayer] | None = None
    roles: Roles | None = None
    role_evidence: dict[str, RoleEvidence] | None = None
    pattern_examples: tuple[PatternExample, ...] | None = None
    pruning: Pruning | None = None
    comparison: Comparison | None = None
    skipped: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The content of `results.json`."""
        return {"format": FORMAT, **encode(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False) + "\n"

    def to_frame(self) -> "pd.DataFrame":
        """A row for each head, with a column for everything measured on it."""
        from headgauge.results.columns import to_frame

        return to_frame(self)

    def save(self, folder: PathLike) -> Path:
        """Write `results.json`, `heads.csv` and `report.html`, and return the report's path."""
        from headgauge.results.columns import to_csv

        data, table, page = (Path(folder, name) for name in FILE_NAMES)
        write_text(data, self.to_json())
        write_text(table, to_csv(self))
        write_text(page, _report().html(self))
        return page

    def plot(self, name: str | None = None) -> "Figure":
        """One Matplotlib figure, by default the main one. An unknown name lists the others."""
        return _report().figure(self, name)

    def _repr_html_(self) -> str:
        return _report().notebook(self)

    def __repr__(self) -> str:
        found = (sentence for topic in _report().findings(self).values() for sentence in topic)
        return "\n".join([f"{self.run.command} of {self.run.model}", *found])


def _report() -> Any:
    import headgauge.report

    return headgauge.report


def results_file(path: PathLike) -> Path:
    return Path(path, FILE_NAMES[0]) if Path(path).is_dir() else Path(path)


def read_results(path: PathLike) -> Results:
    """Open a `results.json`, or the folder that holds one. Needs neither torch nor the model."""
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
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HeadgaugeError(f"{file} is not a headgauge results file ({cause(error)}).") from error
