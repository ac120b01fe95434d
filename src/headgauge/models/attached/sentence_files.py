"""Has sentence-transformers build the modules that a model's files name, around that model.

The library would load the transformer a second time. It is handed the one in memory instead, which
may have been pruned, adapted or filled from a checkpoint since.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
from torch import nn

from headgauge.errors import HeadgaugeError, first_line, raise_if_out_of_memory
from headgauge.spelling import option

MODULE_LIST = "modules.json"
_GENERAL_SETTINGS = "config_sentence_transformers.json"
SETTINGS_FILES = (MODULE_LIST, _GENERAL_SETTINGS, "sentence_bert_config.json")
EMBEDDER = "SentenceTransformer"  # The class of the library that gives one vector for each text.


class SourceFiles:
    """Finds files in the folder, or at the hub revision, from which a model was loaded."""

    def __init__(self, source: str, revision: str | None) -> None:
        self.source = source
        self.revision = revision
        self.fetch_failed = False  # Whether a file may exist on the hub, and could not be had.

    @staticmethod
    def of(config: Any) -> "SourceFiles":
        source = str(getattr(config, "name_or_path", "") or "")
        return SourceFiles(source, getattr(config, "_commit_hash", None))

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
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise HeadgaugeError(f"{path} cannot be read ({first_line(error)}).") from error

    def library_class(self) -> str | None:
        """Returns the name of the class of sentence-transformers that saved the files, if any."""
        if not self.find(MODULE_LIST):
            return None
        return self.read_json(_GENERAL_SETTINGS).get("model_type", EMBEDDER)


def embedder_around(model: Any, files: SourceFiles) -> Any:
    """Returns the `SentenceTransformer` that `files` describe, which runs on `model`.

    `model` is no submodule of it, so nothing that the library does to its modules reaches it.
    """
    if model.config.is_encoder_decoder:
        raise _refusal(files, "the library would keep only its encoder")
    import sentence_transformers as library

    class Embedder(library.SentenceTransformer):
        def _load_module_class_from_ref(self, *args: Any, **kwargs: Any) -> type:
            module_class = super()._load_module_class_from_ref(*args, **kwargs)
            if issubclass(module_class, library.base.modules.Transformer):
                return _running_on(model, module_class)
            return module_class

    try:
        with torch.inference_mode(False):  # Gradients must be able to pass through its weights.
            embedder = Embedder(
                files.source,
                revision=files.revision,
                device="cpu",
                # Code among the files may run only if the model is such code itself.
                trust_remote_code=type(model).__module__.startswith("transformers_modules."),
                # The library would otherwise look the name of a local folder up on the hub.
                model_card_data=library.SentenceTransformerModelCardData(local_files_only=True),
            )
    except HeadgaugeError:
        raise
    except Exception as error:  # The libraries below raise every kind.
        raise_if_out_of_memory(error)
        if "trust_remote_code" in str(error):
            raise _refusal(files, "some of its modules are code of its own") from error
        raise HeadgaugeError(
            f"sentence-transformers cannot open {files.source} ({first_line(error)})."
        ) from error
    if embedder.transformers_model not in (model, model.base_model):
        raise _refusal(files, "its first module loads a transformer of its own")
    return embedder.requires_grad_(False).eval()


def _running_on(model: Any, module_class: Any) -> type:
    """Returns a subclass of the library's `Transformer` that takes `model` in place of loading."""

    class Borrowing(module_class):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.__dict__["model"] = self._modules.pop("model")

        def _load_config(self, name: str, _backend: str, settings: dict[str, Any]) -> Any:
            _check_settings(name, model.config, settings)
            return copy.deepcopy(model.config), False  # The library changes what it is given.

        def _load_model(self, _name: str, task: str, *_args: Any, **_kwargs: Any) -> nn.Module:
            return model.base_model if task == "feature-extraction" else model

    return Borrowing


def _check_settings(name: str, config: Any, settings: dict[str, Any]) -> None:
    """Refuses a model whose config lacks a change that the library would have loaded it with."""
    for key, value in settings.items():
        if key != "use_cache" and getattr(config, key, value) != value:
            raise HeadgaugeError(
                f"The sentence-transformers files of {name} set {key} to {value!r}, which its "
                f"config does not; set it with {option('model_args')}."
            )


def _refusal(files: SourceFiles, why: str) -> HeadgaugeError:
    return HeadgaugeError(
        f"{files.source} cannot be opened by its name, since {why}; in Python, load it with "
        "sentence_transformers.SentenceTransformer, and pass that as the model."
    )
