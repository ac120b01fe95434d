"""Reads how to make a sentence embedding from the files of a sentence-transformers folder."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from headgauge.errors import HeadgaugeError, first_line
from headgauge.models.attached.pooling import POOLING_MODES, Dense, RecipeStep, SentenceRecipe

_MODULE_LIST = "modules.json"
_TRANSFORMER_SETTINGS = "sentence_bert_config.json"
_GENERAL_SETTINGS = "config_sentence_transformers.json"
_FILES_OF_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")
_STEPS_AFTER_POOLING = {"Dense", "Normalize", "Dropout"}

_ModuleEntry = dict[str, str]  # From modules.json: a module's "type", and the "path" of its folder.


class _SourceFiles:
    """Finds files in the folder, or at the hub revision, from which a config was loaded."""

    def __init__(self, config: Any) -> None:
        self.source = str(getattr(config, "name_or_path", "") or "")
        self.revision = getattr(config, "_commit_hash", None)
        self.fetch_failed = False  # Whether a file may exist on the hub, and could not be had.

    def find(self, name: str) -> Path | None:
        """Returns a file's local path, or None. A name that leaves the folder finds nothing."""
        if not self.source or ".." in Path(name).parts or Path(name).is_absolute():
            return None
        if Path(self.source).is_dir():
            path = Path(self.source, name)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        except (errors.RemoteEntryNotFoundError, errors.HFValidationError):
            return None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
            # The cache also knows which files do not exist.
            if try_to_load_from_cache(self.source, name, revision=self.revision) is None:
                self.fetch_failed = True
            return None

    def read_json(self, name: str) -> Any:
        """Returns the contents of a JSON file, or an empty dict if there is no such file."""
        path = self.find(name)
        return json.loads(path.read_bytes()) if path else {}

    def module_settings(self, folder: str) -> dict[str, Any]:
        """Returns the config of the module in `folder`, which must have one."""
        settings = self.read_json(f"{folder}/config.json")
        if not settings:
            raise FileNotFoundError(f"{folder}/config.json is missing")
        return settings


def read_recipe(config: Any, *, required: bool) -> tuple[SentenceRecipe | None, tuple[str, ...]]:
    """Returns the recipe that a model's files hold, or None, and notes for the user.

    A recipe is `required` of a model without a task head. In any other, modules that pool nothing
    are taken to belong to that head.
    """
    files = _SourceFiles(config)
    try:
        modules = files.read_json(_MODULE_LIST)
        if not modules and required and files.fetch_failed:
            note = (
                f"The files of {files.source} could not be fetched, so it is not known whether "
                "they ask for another pooling."
            )
            return None, (note,)
        if not modules:
            return None, ()
        if not required and not any(_kind(module) == "Pooling" for module in modules):
            return None, ()
        return _recipe(files, modules)
    except (ValueError, LookupError, TypeError, OSError) as error:
        raise HeadgaugeError(
            f"The sentence-transformers files of {files.source} cannot be read "
            f"({first_line(error)})."
        ) from error


def prompt_notes(prompts: dict[str, str] | None, default_name: str | None) -> tuple[str, ...]:
    """Returns a note if the model has a default prompt, which headgauge does not add."""
    prompt = (prompts or {}).get(default_name or "")
    if not prompt:
        return ()
    return (f"The model expects {prompt!r} before each text; it is not added here.",)


def copy_sentence_files(module: nn.Module, folder: Path) -> None:
    """Copies the sentence-transformers files of the model's source, if it has any, to `folder`."""
    files = _SourceFiles(getattr(module, "config", None))
    modules = files.read_json(_MODULE_LIST)
    if not modules:
        return
    names = [_MODULE_LIST, _TRANSFORMER_SETTINGS, _GENERAL_SETTINGS]
    for entry in modules[1:]:  # The first is the transformer itself.
        if entry["path"]:
            names += [f"{entry['path']}/{name}" for name in _FILES_OF_A_MODULE]
    for name in names:
        original = files.find(name)
        if original:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, folder / name)


def _kind(module: _ModuleEntry) -> str:
    """Returns the class name of one of the library's modules, or the whole path of any other."""
    path = module["type"]
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _not_understood(files: _SourceFiles, means: str) -> HeadgaugeError:
    return HeadgaugeError(
        f"{files.source} makes its embedding with {means}, which headgauge cannot do by itself; in "
        f"Python, pass sentence_transformers.SentenceTransformer({files.source!r}) as the model."
    )


def _recipe(
    files: _SourceFiles, modules: list[_ModuleEntry]
) -> tuple[SentenceRecipe, tuple[str, ...]]:
    kinds = [_kind(module) for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not _STEPS_AFTER_POOLING.issuperset(kinds[2:]):
        raise _not_understood(files, f"the modules {', '.join(kinds)}")
    steps = _steps(files, modules[2:])
    transformer_settings = files.read_json(_TRANSFORMER_SETTINGS)
    general_settings = files.read_json(_GENERAL_SETTINGS)

    width = general_settings.get("truncate_dim")
    if width:
        steps.append(RecipeStep(f"keep {width} numbers", lambda x: x[:, :width]))
    max_length = transformer_settings.get("max_seq_length")
    if not max_length:
        max_length = files.read_json("tokenizer_config.json").get("model_max_length")
    modes = _pooling_modes(files, modules[1]["path"])
    recipe = SentenceRecipe(modes, steps, int(max_length) if max_length else None)

    prompts = general_settings.get("prompts")
    notes = prompt_notes(prompts, general_settings.get("default_prompt_name"))
    if transformer_settings.get("do_lower_case"):
        notes += (f"{files.source} expects texts in lower case; they are not changed here.",)
    return recipe, notes


def _pooling_modes(files: _SourceFiles, folder: str) -> list[str]:
    settings = files.module_settings(folder)
    stated = settings.get("pooling_mode")
    if stated:
        modes = [stated] if isinstance(stated, str) else list(stated)
    else:
        modes = [name for name, mode in POOLING_MODES.items() if settings.get(mode.switch)]
    if any(mode not in POOLING_MODES for mode in modes):
        raise _not_understood(files, f"the pooling {modes}")
    return modes or ["mean"]


def _steps(files: _SourceFiles, modules: list[_ModuleEntry]) -> list[RecipeStep]:
    """Returns a step for each module after the pooling. Dropout does nothing in eval mode."""
    steps = []
    for module in modules:
        if _kind(module) == "Dense":
            steps.append(RecipeStep("project", _dense(files, module["path"])))
        elif _kind(module) == "Normalize":
            settings = files.read_json(f"{module['path']}/config.json")
            _check_acts_on_embedding(files, settings, module["path"])
            steps.append(RecipeStep("normalise", functional.normalize))
    return steps


def _check_acts_on_embedding(files: _SourceFiles, settings: dict[str, Any], folder: str) -> None:
    """Refuses a module that reads or writes anything but the sentence embedding."""
    for setting in ("module_input_name", "module_output_name"):
        feature = settings.get(setting)
        if feature not in (None, "sentence_embedding"):
            raise _not_understood(files, f"{folder} acting on {feature}")


def _dense(files: _SourceFiles, folder: str) -> Dense:
    settings = files.module_settings(folder)
    _check_acts_on_embedding(files, settings, folder)
    activation = _activation(files, settings.get("activation_function", "torch.nn.Tanh"))
    state = _weights(files, folder)
    if state.keys() - {"linear.weight", "linear.bias"} or settings.get("use_residual"):
        raise _not_understood(files, f"a Dense module of another kind in {folder}")
    return Dense(state["linear.weight"], state.get("linear.bias"), activation)


def _activation(files: _SourceFiles, class_path: str) -> nn.Module:
    """Returns the named module of `torch.nn`. Nothing that a file names is ever imported."""
    activation_class = getattr(nn, class_path.rpartition(".")[2], None)
    is_from_torch = class_path.startswith("torch.") and isinstance(activation_class, type)
    if activation_class is None or not is_from_torch or not issubclass(activation_class, nn.Module):
        raise _not_understood(files, f"the activation {class_path}")
    return activation_class()


def _weights(files: _SourceFiles, folder: str) -> dict[str, Tensor]:
    safetensors_file = files.find(f"{folder}/model.safetensors")
    if safetensors_file:
        return load_file(safetensors_file)
    pickled_file = files.find(f"{folder}/pytorch_model.bin")
    if pickled_file:
        return torch.load(pickled_file, map_location="cpu", weights_only=True)
    raise FileNotFoundError(f"{folder} holds no weights")
