"""Lists the checkpoints of one training run, in order of step."""

import glob
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headgauge.errors import HeadgaugeError, short_list
from headgauge.models.loading.checkpoint import read_checkpoint
from headgauge.models.loading.source import refuse_revision
from headgauge.spelling import option

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_GENERIC_STEMS = ("model", "pytorch_model", "ckpt", "checkpoint")


@dataclass(frozen=True)
class Checkpoint:
    """Says how to open the model as it was at one step of training."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)  # The model is opened with these.
    model: str | None = None  # A folder to open in the model's place, if there is a whole one.


def in_order(
    model: object,
    patterns: Sequence[str],
    revisions: Sequence[str],
    *,
    key: str | None,
    trust: bool,
) -> tuple[dict[int, Checkpoint], dict[str, str]]:
    """Returns the checkpoints by step, and the name of each unusable one with the reason."""
    by_step: dict[int, Checkpoint] = {}
    skipped = {}
    for checkpoint in _list_checkpoints(model, patterns, revisions):
        try:
            step = _step_of(checkpoint, key, trust)
        except HeadgaugeError as error:
            skipped[checkpoint.name] = str(error)
            continue
        if step in by_step:
            raise HeadgaugeError(
                f"{by_step[step].name} and {checkpoint.name} are both of step {step}; drop one."
            )
        by_step[step] = checkpoint
    return dict(sorted(by_step.items())), skipped


def _list_checkpoints(
    model: object, patterns: Sequence[str], revisions: Sequence[str]
) -> list[Checkpoint]:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    if patterns and revisions:
        raise HeadgaugeError(f"Give {option('checkpoints')} or {option('revision')}, not both.")
    if revisions:
        if not name or os.path.exists(name.rpartition(":")[0] or name):  # noqa: PTH110
            refuse_revision(revisions[0], "the model is on this machine")
        return [Checkpoint(tag, {"revision": tag}) for tag in dict.fromkeys(revisions)]
    if patterns:
        # Several patterns may match one file.
        paths = {path.resolve(): path for pattern in patterns for path in _matching_paths(pattern)}
        return [_checkpoint_at(path, name) for path in paths.values()]
    if name and (folders := sorted(filter(Path.is_dir, Path(name).glob("checkpoint-*")))):
        return [_whole_model(folder, name) for folder in folders]
    raise HeadgaugeError(
        f"Name the checkpoints with {option('checkpoints')} or {option('revision')}, or give a "
        "trainer's folder of checkpoint-N folders as the model."
    )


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
    return _whole_model(path, model_name)


def _whole_model(folder: Path, parent: str) -> Checkpoint:
    options = {}
    # A trainer may have saved the tokenizer only once, beside its checkpoints.
    if _has_tokenizer(Path(parent)) and not _has_tokenizer(folder):
        options["tokenizer"] = parent
    return Checkpoint(str(folder), options, model=str(folder))


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").is_file()


def _step_of(checkpoint: Checkpoint, key: str | None, trust: bool) -> int:
    """Returns the step that the checkpoint stores, or else the one in its name."""
    path = Path(checkpoint.name)
    step = None if "revision" in checkpoint.options else _stored_step(path, key, trust)
    is_commit_hash = re.fullmatch("[0-9a-f]{40}", path.name)
    if step is None and not is_commit_hash:
        step = _step_in_name(path.name)
    # For any other file, the number in its folder's name would be that of the run.
    if step is None and path.stem in _GENERIC_STEMS:
        step = _step_in_name(path.parent.name)
    if step is None:
        raise HeadgaugeError(f"{checkpoint.name} gives no step, neither inside nor in its name.")
    return step


def _stored_step(path: Path, key: str | None, trust: bool) -> int | None:
    if not path.is_dir():
        _, step = read_checkpoint(path, key=key, trust=trust)
        return step
    try:
        return int(json.loads((path / "trainer_state.json").read_bytes())["global_step"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _step_in_name(name: str) -> int | None:
    """Returns the last number after "step" or "iter", or else the last of all. 5k is 5000."""
    numbers = re.findall(r"(?:step|iter)\D{0,4}?(\d+)(k?)", name.lower())
    numbers = numbers or re.findall(r"(\d+)(k?)", name.lower())
    if not numbers:
        return None
    digits, suffix = numbers[-1]
    return int(digits) * 1000 if suffix else int(digits)
