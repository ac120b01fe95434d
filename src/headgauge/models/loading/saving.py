"""Saves a model's folder: checked before the work, verified before it appears, never half there."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model
from torch import nn

from headgauge.batch import InputSpec
from headgauge.errors import HeadgaugeError
from headgauge.files import check_writable, replacing
from headgauge.models.attached.library import is_sentence_transformer, is_transformers
from headgauge.models.attached.sentences import copy_sentence_files
from headgauge.models.hooking.patching import swapped
from headgauge.models.loading.hub import quiet_transformers
from headgauge.spelling import option

WEIGHTS = "model.safetensors"
_MANIFEST = "headgauge-files.json"


def _manifest_of(folder: Path) -> bytes:
    """Returns the checksum of every file in the folder, as the manifest stores them."""
    checksums = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != _MANIFEST:
            with path.open("rb") as file:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
            checksums[path.relative_to(folder).as_posix()] = checksum
    return json.dumps(checksums).encode()


def _is_untouched_save(folder: Path) -> bool:
    manifest = folder / _MANIFEST
    return manifest.is_file() and manifest.read_bytes() == _manifest_of(folder)


def check_save_folder(folder: Path, inputs: Sequence[Any], out: Any) -> None:
    """Refuses a folder that holds the run's `inputs`, its `out`, or anything but our own save."""
    target = folder.resolve()
    input_paths = [Path(source) for source in inputs if isinstance(source, str | Path) and source]
    if any(path.exists() and path.resolve().is_relative_to(target) for path in input_paths):
        raise HeadgaugeError(
            f"{option('save', str(folder))} would overwrite its source; choose a new folder."
        )
    if out and Path(out).resolve().is_relative_to(target):
        raise HeadgaugeError(
            f"{option('save', str(folder))} holds only the model; choose an {option('out')} "
            "outside it."
        )
    check_writable(target.parent)
    is_taken = target.is_file() or (target.is_dir() and any(target.iterdir()))
    if is_taken and not _is_untouched_save(target):
        raise HeadgaugeError(
            f"{folder} already holds something else; choose a new {option('save')} folder."
        )


@contextmanager
def saved(module: Any, spec: InputSpec, folder: Path, **metadata: str) -> Iterator[Path]:
    """Writes the model to a staging folder, and yields that for the caller to verify and add to.

    It becomes `folder` only if the block succeeds.
    """
    with replacing(folder.resolve()) as staging:
        staging.mkdir()
        _write_model(module, spec, staging, metadata)
        yield staging
        (staging / _MANIFEST).write_bytes(_manifest_of(staging))
        for path in staging.rglob("*"):
            if path.is_file():  # safetensors writes for the owner alone, whatever the umask.
                shutil.copymode(staging / _MANIFEST, path)
        check_save_folder(folder, [], None)  # Something may have been put there during the work.
        if folder.exists():
            folder.resolve().rename(staging.with_name(f"{staging.name}.old"))


def _write_model(module: Any, spec: InputSpec, folder: Path, metadata: dict[str, str]) -> None:
    with quiet_transformers():
        if is_transformers(module):
            _save_pretrained(module, folder)
        elif is_sentence_transformer(module):
            module.save(str(folder), create_model_card=False)
        else:
            save_model(module, str(folder / WEIGHTS), metadata=metadata or None)
        for preprocessor in (spec.tokenizer, spec.processor):
            if hasattr(preprocessor, "save_pretrained"):
                preprocessor.save_pretrained(folder)
    if is_transformers(module):
        copy_sentence_files(module, folder)


def _save_pretrained(module: Any, folder: Path) -> None:
    """Saves a transformers model with its settings for generation, whatever they are."""
    settings = vars(module).get("generation_config")
    if settings is None or not module.can_generate():
        module.save_pretrained(folder)
        return
    # transformers loads some settings that it then refuses to save, so it is shown the defaults.
    with swapped(vars(module), "generation_config", type(settings)()):
        module.save_pretrained(folder)
    settings.to_json_file(folder / "generation_config.json")


def stored_dtype(module: nn.Module) -> torch.dtype:
    """Returns the dtype of the checkpoint that a module was loaded from, or else the module's."""
    dtype_in_memory = next(p.dtype for p in module.parameters() if p.is_floating_point())
    return vars(module).get("headgauge_source", {}).get("dtype") or dtype_in_memory


def source_bytes(module: nn.Module) -> int:
    """Returns the size of a module's weights in a file, if saved as a pruned one's are."""
    by_address = {tensor.data_ptr(): tensor for tensor in module.state_dict().values()}
    float_size = stored_dtype(module).itemsize
    return sum(
        tensor.numel() * (float_size if tensor.is_floating_point() else tensor.element_size())
        for tensor in by_address.values()  # Tied weights are stored once.
    )
