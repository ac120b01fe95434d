"""Lists the checkpoints of one training run, in order of step."""

import glob
import json
import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headgauge.errors import HeadgaugeError, short_list
from headgauge.models.attached.sentence_files import SourceFiles
from headgauge.models.loading.checkpoint import read_checkpoint
from headgauge.models.loading.source import ADAPTER_CONFIG, refuse_revision
from headgauge.models.loading.steps import Counts, how_to_give_steps, read_steps, stored_counts
from headgauge.models.loading.user_code import beside, split_factory
from headgauge.spelling import option

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Checkpoint:
    """Says how to open the model as it was at one step of training."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)  # The model is opened with these.
    model: str | None = None  # A folder to open in the model's place, if there is a whole one.
    step: int | None = None  # If the user gave it.


@dataclass(frozen=True)
class Checkpoints:
    """Holds the checkpoints of a run by their steps, in order."""

    by_step: dict[int, Checkpoint]
    skipped: dict[str, str]  # The name of each unusable one, with the reason.
    notes: tuple[str, ...]


def in_order(
    model: object,
    patterns: Sequence[str],
    revisions: Sequence[str],
    *,
    key: str | None,
    trust: bool,
) -> Checkpoints:
    """Lists and dates the checkpoints. A pattern or revision may start with its step, as `100=`."""
    checkpoints = _list_checkpoints(model, patterns, revisions)
    code = (
        split_factory(model) if isinstance(model, str) else None
    )  # A pickle may name its classes.
    stored, skipped = {}, {}
    for checkpoint in checkpoints:
        if checkpoint.step is None:
            try:
                with beside(code[0]) if code else nullcontext():
                    stored[checkpoint.name] = _stored_counts(checkpoint, key, trust)
            except HeadgaugeError as error:
                skipped[checkpoint.name] = str(error)
    steps, stand_in = read_steps(stored)
    for name in stored:
        if name not in steps:
            skipped[name] = (
                f"{name} gives no step, neither inside nor in its name; {how_to_give_steps()}."
            )
    by_step: dict[int, Checkpoint] = {}
    for checkpoint in checkpoints:
        step = steps.get(checkpoint.name, checkpoint.step)
        if step in by_step:
            raise HeadgaugeError(
                f"{by_step[step].name} and {checkpoint.name} are both of step {step}; drop one, or "
                f"{how_to_give_steps()}."
            )
        if step is not None:
            by_step[step] = checkpoint
    note = f"The checkpoints state no steps, so the {stand_in} stands for the step."
    return Checkpoints(dict(sorted(by_step.items())), skipped, (note,) if stand_in else ())


def _list_checkpoints(
    model: object, patterns: Sequence[str], revisions: Sequence[str]
) -> list[Checkpoint]:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    if patterns and revisions:
        raise HeadgaugeError(f"Give {option('checkpoints')} or {option('revision')}, not both.")
    if revisions:
        if not name or os.path.exists(name.rpartition(":")[0] or name):  # noqa: PTH110
            refuse_revision(revisions[0], "the model is on this machine")
        tags = map(_split_step, revisions)
        return _each_once([(t, Checkpoint(t, {"revision": t}, step=step)) for step, t in tags])
    if patterns:
        return _each_once(
            [
                (path.resolve(), replace(_checkpoint_at(path, name), step=step))
                for step, pattern in map(_split_step, patterns)
                for path in _matching_paths(pattern)
            ]
        )
    if name and (folders := sorted(filter(Path.is_dir, Path(name).glob("checkpoint-*")))):
        return [_whole_model(folder, name) for folder in folders]
    raise HeadgaugeError(
        f"Name the checkpoints with {option('checkpoints')} or {option('revision')}, or give a "
        "trainer's folder of checkpoint-N folders as the model."
    )


def _split_step(text: str) -> tuple[int | None, str]:
    """Parts the step from `100=last.pt`. Without one, the step is None."""
    match = re.fullmatch(r"(\d+)=(.+)", text)
    if match and not os.path.exists(text):  # noqa: PTH110 (a name may be too long for a path)
        return int(match[1]), match[2]
    return None, text


def _each_once(listed: Sequence[tuple[object, Checkpoint]]) -> list[Checkpoint]:
    """Drops the repeats of an identity, as of a file that two patterns match. A given step wins."""
    dated = {identity for identity, checkpoint in listed if checkpoint.step is not None}
    unique = {
        (identity, checkpoint.step): checkpoint
        for identity, checkpoint in listed
        if checkpoint.step is not None or identity not in dated
    }
    return list(unique.values())


def _matching_paths(pattern: str) -> list[Path]:
    if Path(pattern).exists():
        return [Path(pattern)]
    if names := glob.glob(pattern, recursive=True):  # noqa: PTH207
        return [Path(name) for name in sorted(names)]
    parent = Path(pattern).parent
    neighbours = sorted(path.name for path in parent.iterdir()) if parent.is_dir() else []
    hint = f" ({parent} holds {short_list(neighbours)})" if neighbours else ""
    raise HeadgaugeError(f"No file matches {pattern}{hint}.")


def _checkpoint_at(path: Path, model_name: str) -> Checkpoint:
    """Takes a path as weights for the named model, or else as the folder of a whole model."""
    if not path.is_dir():
        return Checkpoint(str(path), {"ckpt": path})
    weight_files = [path / name for name in _WEIGHT_FILES if (path / name).is_file()]
    is_in_models_folder = model_name and Path(model_name).resolve() == path.parent.resolve()
    if weight_files and not is_in_models_folder:
        return Checkpoint(str(path), {"ckpt": weight_files[0]})
    if model_name and not is_in_models_folder:
        _check_base(path, model_name)
    return _whole_model(path, model_name)


def _check_base(folder: Path, model_name: str) -> None:
    """Refuses an adapter that would be loaded onto another model than the one that was named."""
    base = SourceFiles(str(folder), None).read_json(ADAPTER_CONFIG).get("base_model_name_or_path")
    names_a_model = not Path(model_name).is_dir() or Path(model_name, "config.json").is_file()
    if base and names_a_model and os.path.realpath(base) != os.path.realpath(model_name):
        raise HeadgaugeError(
            f"{folder} holds an adapter for {base}, and not for {model_name}; name that model, or "
            f"correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        )


def _whole_model(folder: Path, parent: str) -> Checkpoint:
    options = {}
    # A trainer may have saved the tokenizer only once, beside its checkpoints.
    if _has_tokenizer(Path(parent)) and not _has_tokenizer(folder):
        options["tokenizer"] = parent
    return Checkpoint(str(folder), options, model=str(folder))


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").is_file()


def _stored_counts(checkpoint: Checkpoint, key: str | None, trust: bool) -> Counts:
    path = Path(checkpoint.name)
    if "revision" in checkpoint.options:
        return {}
    if not path.is_dir():
        _, counts = read_checkpoint(path, key=key, trust=trust)
        return counts
    try:
        return stored_counts(json.loads((path / "trainer_state.json").read_bytes()))
    except (OSError, ValueError, AttributeError):
        return {}
