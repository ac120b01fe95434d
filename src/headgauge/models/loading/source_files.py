"""Finds what a new model takes over from its source: files, and tensors that were not loaded.

The files are all but the weights, their exports, and what runs have left there.
"""

import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars
from torch import Tensor

from headgauge.errors import short_list
from headgauge.models.attached.sentence_files import MODULE_LIST, SourceFiles
from headgauge.models.loading.source import ADAPTER_CONFIG, Source, read_weights
from headgauge.progress import say

_WEIGHTS = (
    *("*.safetensors", "*.bin", "*.index.json", "*.pt", "*.pth", "*.ckpt", "*.ckpt.*", "*.distcp"),
    *("*.h5", "*.keras", "*.msgpack", "*.ot", "*.npz", "*.pb", "*.pdparams", "*.nemo", "*.tar"),
    *("*.onnx", "*.onnx?data", "*.ort", "*.gguf", "*.ggml", "*.llamafile", "*.tflite", "*.pte"),
    *("*.pt2", "*.engine", "*.mlmodel", "*openvino*", "*.zip", "*.tar.gz", "consolidated*"),
)
# They describe the intact model's weights, or a run that trained or measured it.
_LEFT_BY_RUNS = (
    *(ADAPTER_CONFIG, "params.json", "ort_config.json", "trainer_state.json", "*results.json"),
    *("*results.csv", "*.log", "*tfevents*", "*.wandb", "*.pyc", "rng_state*", "emissions.csv"),
    *("heads.csv", "report.html", "journal-*.jsonl", "headgauge-files.json"),
)
# On the user's machine, these may be the data that the model was trained on, or a job's output.
_USERS_WORK = (
    *("*.jsonl", "*.csv", "*.tsv", "*.parquet", "*.arrow", "*.out", "*.err", "*.ipynb", "*.sh"),
    *("*predictions*", "*results*", "*args.json", "hparams.yaml"),
)
_NEEDED_TO_LOAD = ("*config*.json", "tokenizer*", "*vocab*", "merges.txt", "modules.json", "*.py")
_TOKENIZER = ("tokenizer*", "*vocab*", "merges.txt", "*tokens*.json", "*.model", "chat_template*")
_USERS_FOLDER = re.compile(rb"(?<![\w:/.~-])/(?!usr/|bin/|etc/|dev/)[\w.-]+/[\w.-]+")
_EXPORTS = ("onnx", "openvino", "coreml", "original", "*.mlpackage")  # Names of folders.
_MORE_TEMPLATES = "additional_chat_templates"


def source_files(model: Any, private: Collection[Path]) -> dict[str, Path]:
    """Returns each file to take over by its name in the folder. None is one of the `private` paths.

    An adapter's files come before those of its base. A model that was built in memory has none.
    """
    config = model.config
    own = Source(str(config.name_or_path or ""), getattr(config, "_commit_hash", None))
    files = _files_of(own, private)
    if base := vars(model).get("headgauge_source", {}).get("base"):
        files.pop("README.md", None)  # It describes an adapter.
        has_tokenizer = "tokenizer_config.json" in files
        for name, path in _files_of(base, private).items():
            if not (has_tokenizer and _matches(path, _TOKENIZER)):
                files.setdefault(name, path)
    return files


def unloaded_tensors(model: Any) -> dict[str, Tensor]:
    """Returns what the source stores for other classes of its family, such as BERT's pooler."""
    stored = vars(model).get("headgauge_source", {})
    if not stored.get("unloaded") or not stored.get("weights"):
        return {}
    weights = read_weights(stored["weights"].weight_files(), "cpu")
    return {key: weights[key] for key in stored["unloaded"] if key in weights}


def _files_of(source: Source, private: Collection[Path]) -> dict[str, Path]:
    if not source.is_folder:
        snapshot = _snapshot(source)
        return _files_in(snapshot, ()) if snapshot else {}
    files = _files_in(Path(source.name), [Path(os.path.realpath(path)) for path in private])
    left_out = [name for name, path in files.items() if _may_be_private(path)]
    if left_out:
        say(f"These files of the source may be private, so they stay out: {short_list(left_out)}.")
    return {name: path for name, path in files.items() if name not in left_out}


def _may_be_private(path: Path) -> bool:
    """Says whether a file looks like the user's own work, or names a folder of this machine."""
    if _matches(path, _NEEDED_TO_LOAD):
        return False
    if _matches(path, _USERS_WORK):
        return True
    with path.open("rb") as file:
        return any(map(os.path.exists, _USERS_FOLDER.findall(file.read(1 << 20))))


def _snapshot(source: Source) -> Path | None:
    """Returns a hub model's folder. Without the hub, that holds only what was downloaded before."""
    if not source.revision:  # transformers has not noted it, but has left the model in the cache.
        try:
            cached_config = try_to_load_from_cache(source.name, "config.json")
        except errors.HFValidationError:
            return None
        if not isinstance(cached_config, str):
            return None
        source = Source(source.name, Path(cached_config).parent.name)
    files = SourceFiles(source.name, source.revision)
    for module in _module_folders(files.find(MODULE_LIST)):  # The pattern below passes them over.
        files.find(f"{module}/model.safetensors") or files.find(f"{module}/pytorch_model.bin")
    not_fetched = [*_WEIGHTS, *_LEFT_BY_RUNS, *(f"{name}/*" for name in _EXPORTS)]
    with disable_progress_bars(), suppress(errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
        snapshot_download(source.name, revision=source.revision, ignore_patterns=not_fetched)
    config_file = files.find("config.json") or files.find(ADAPTER_CONFIG)
    return config_file.parent if config_file else None


def _module_folders(module_list: Path | None) -> list[str]:
    """Returns the folders of the modules that sentence-transformers runs after the transformer."""
    if module_list is None or not module_list.is_file():
        return []
    return [entry["path"] for entry in json.loads(module_list.read_bytes())[1:] if entry["path"]]


def _files_in(root: Path, private: Collection[Path]) -> dict[str, Path]:
    root = Path(os.path.realpath(root))
    needed_folders = {*_module_folders(root / MODULE_LIST), _MORE_TEMPLATES}
    is_workplace = Path.cwd().is_relative_to(root)  # Its other folders are then not the model's.
    files: dict[str, Path] = {}
    for entry in sorted(root.iterdir()):
        if entry.name.startswith(".") and entry.name != ".gitattributes":
            continue
        inside = _visible_files(entry) if entry.is_dir() else [entry]
        if entry.name not in needed_folders:
            is_private = any(path.is_relative_to(entry) for path in private)
            is_foreign = entry.is_dir() and (is_workplace or entry.is_symlink())
            if is_private or is_foreign or _is_stale(entry, inside):
                continue
        files |= {path.relative_to(root).as_posix(): path for path in inside if path.is_file()}
    return files


def _visible_files(folder: Path) -> list[Path]:
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return [path for path in paths if "/." not in f"/{PurePosixPath(path.relative_to(folder))}"]


def _is_stale(entry: Path, inside: Iterable[Path]) -> bool:
    """Says whether a file holds weights or a run's state, or a folder holds any such file."""
    if entry.is_dir() and _matches(entry, _EXPORTS):
        return True
    return any(_matches(path, (*_WEIGHTS, *_LEFT_BY_RUNS)) for path in inside)


def _matches(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatch(path.name.lower(), pattern) for pattern in patterns)
