"""Saves a model's folder: checked before the work, verified before it appears, never half there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model
from torch import nn

from headgauge.batch import InputSpec
from headgauge.folders import staged_folder
from headgauge.models.attached.library import is_sentence_transformer, is_transformers
from headgauge.models.attached.sentences import copy_sentence_files
from headgauge.models.hooking.patching import swapped
from headgauge.models.loading.hub import quiet_transformers

WEIGHTS = "model.safetensors"


@contextmanager
def saved(module: Any, spec: InputSpec, folder: Path, **metadata: str) -> Iterator[Path]:
    """Writes the model to a staging folder, and yields that for the caller to verify and add to.

    It becomes `folder` only if the block succeeds.
    """
    with staged_folder(folder) as staging:
        _write_model(module, spec, staging, metadata)
        yield staging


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
