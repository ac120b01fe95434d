"""Saves a new model as its source's folder with the change applied. It is never half there."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model

from headgauge.folders import staged_folder
from headgauge.models.attached.library import is_sentence_transformer, is_transformers
from headgauge.models.attached.model import Attached
from headgauge.models.attached.sentence_files import SETTINGS_FILES
from headgauge.models.hooking.patching import swapped
from headgauge.models.loading.hub import quiet_transformers
from headgauge.models.loading.preprocessor_files import write_preprocessors
from headgauge.models.loading.settings import respell_config, respell_generation_config
from headgauge.models.loading.source_files import source_files, unloaded_tensors
from headgauge.tasks import EMBED

WEIGHTS = "model.safetensors"
CARD = "README.md"
_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"


@contextmanager
def saved(
    model: Attached,
    folder: Path,
    *,
    dtype: torch.dtype,
    private: Collection[Path],
    metadata: Mapping[str, str] | None = None,
) -> Iterator[Path]:
    """Writes the model to a staging folder, and yields that for the caller to verify and add to.

    It becomes `folder` only if the block succeeds. Its config states `dtype`. Of the source's
    files, none of the `private` paths is taken over.
    """
    module: Any = model.module
    network = module.transformers_model if is_sentence_transformer(module) else module
    with staged_folder(folder) as staging:
        with quiet_transformers():
            originals = source_files(network, private) if is_transformers(network) else {}
            if is_transformers(module) and model.spec.task is not EMBED:
                originals = _without_embedder(module, originals)
            _write_weights(module, staging, metadata)
            originals = write_preprocessors(model, staging, originals)
            if _CONFIG in originals:
                _respell_settings(network, staging, originals, dtype)
        for name, original in originals.items():
            is_superseded = is_sentence_transformer(module) and (staging / name).parent != staging
            if not (staging / name).exists() and not is_superseded:
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(original, staging / name)
        yield staging


def _without_embedder(module: Any, originals: dict[str, Path]) -> dict[str, Path]:
    """Leaves out the files that would make an embedder of a model that has since got a head."""
    if type(module).__name__ in (module.config.architectures or ()):
        return originals
    return {name: path for name, path in originals.items() if name not in SETTINGS_FILES}


def _write_weights(module: Any, folder: Path, metadata: Mapping[str, str] | None) -> None:
    """Has the model's library write the weights, with the settings and code that go with them."""
    if is_sentence_transformer(module):
        module.save(str(folder), create_model_card=False)
    elif not is_transformers(module):
        save_model(module, str(folder / WEIGHTS), metadata=dict(metadata or {}) or None)
    else:
        _save_pretrained(module, folder)


def _save_pretrained(module: Any, folder: Path) -> None:
    settings = vars(module).get("generation_config") if module.can_generate() else None
    state = module.state_dict() | unloaded_tensors(module)
    if settings is None:
        module.save_pretrained(folder, state_dict=state)
        return
    # transformers loads some settings that it then refuses to save, so it is shown the defaults.
    with swapped(vars(module), "generation_config", type(settings)()):
        module.save_pretrained(folder, state_dict=state)
    settings.to_json_file(folder / _GENERATION_CONFIG)


def _respell_settings(
    network: Any, folder: Path, originals: Mapping[str, Path], dtype: torch.dtype
) -> None:
    if (folder / _CONFIG).exists():
        respell_config(folder / _CONFIG, originals[_CONFIG], type(network.config), dtype)
    if (folder / _GENERATION_CONFIG).exists():
        respell_generation_config(
            folder / _GENERATION_CONFIG,
            originals.get(_GENERATION_CONFIG),
            originals[_CONFIG],
            type(network.generation_config),
        )
