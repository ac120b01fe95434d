"""Writes the lines of Python that open a saved folder, for the user to copy."""

from pathlib import Path
from typing import Any

from headgauge.models.attached.library import is_sentence_transformer, is_transformers
from headgauge.models.attached.model import Attached
from headgauge.models.attached.sentence_files import MODULE_LIST, SourceFiles
from headgauge.models.loading.load import is_timm_folder, timm_source
from headgauge.models.loading.onnx_files import FILE_NAMES
from headgauge.models.loading.saving import WEIGHTS
from headgauge.models.loading.user_code import split_factory
from headgauge.models.surgery.modeling_pruned import auto_classes, has_own_code, is_stock
from headgauge.options import ModelOptions
from headgauge.tasks import Targets


def load_lines(
    model: Attached, staging: Path, folder: Path, options: ModelOptions
) -> tuple[str, ...]:
    """Returns the lines that will open `folder`. `model` was read back from `staging`."""
    module: Any = model.module
    arguments = _quoted(folder)
    if _names_code(staging):
        arguments += ", trust_remote_code=True"
    embeds_sentences = (staging / MODULE_LIST).is_file() and model.spec.task.targets is Targets.NONE
    if is_sentence_transformer(module) or (embeds_sentences and not _is_pruned_encoder(module)):
        lines = [
            "from sentence_transformers import SentenceTransformer",
            f"model = SentenceTransformer({arguments})",
        ]
    elif is_transformers(module):
        lines = _transformers_lines(model, staging, folder, arguments)
    else:
        lines = ["import headgauge as hg", _headgauge_line(model, staging, folder, options)]
    if exported := [name for name in FILE_NAMES.values() if (staging / name).is_file()]:
        session = f"session = onnxruntime.InferenceSession({_quoted(folder / exported[-1])})"
        lines += ["import onnxruntime", session]
    return tuple(lines)


def _names_code(folder: Path) -> bool:
    """Says whether the folder's settings name classes that no installed library has."""
    if any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*config.json")):
        return True
    modules = SourceFiles(str(folder), None).read_json(MODULE_LIST)
    return any(not module["type"].startswith("sentence_transformers.") for module in modules)


def _quoted(text: str | Path) -> str:
    """Returns a Python literal, in double quotes where it can be."""
    literal = repr(text.as_posix() if isinstance(text, Path) else text)
    return literal if '"' in literal else f'"{literal[1:-1]}"'


def _is_pruned_encoder(module: Any) -> bool:
    """Says whether this is the pruned encoder of an encoder-decoder.

    sentence-transformers builds those from the stock class, which the cut tensors do not fit.
    """
    return hasattr(module, "stock_class") and type(module).__name__.endswith("EncoderModel")


def _transformers_lines(model: Attached, staging: Path, folder: Path, arguments: str) -> list[str]:
    module: Any = model.module
    model_class = getattr(module, "stock_class", type(module))
    preprocessors = _preprocessor_classes(model, staging)
    auto_names = list(preprocessors.values())
    imports = []
    if auto := _auto_class(module.config, model_class):
        auto_names.append(auto)
        model_line = f"model = {auto}.from_pretrained({arguments})"
    else:
        class_name = model_class.__name__
        package = "transformers" if is_stock(model_class) else model_class.__module__
        if package != "__main__":
            imports.append(f"from {package} import {class_name}")
        if hasattr(module, "stock_class"):
            imports.append("from headgauge.pruned_v1 import pruned_class")
            class_name = f"pruned_class({class_name})"
        model_line = f"model = {class_name}.from_pretrained({_quoted(folder)})"
    if auto_names:
        imports.append(f"from transformers import {', '.join(sorted(auto_names))}")
    preprocessor_lines = [
        f"{variable} = {auto_name}.from_pretrained({arguments})"
        for variable, auto_name in preprocessors.items()
    ]
    return [*imports, model_line, *preprocessor_lines]


def _preprocessor_classes(model: Attached, staging: Path) -> dict[str, str]:
    """Returns the Auto class that opens the folder's tokenizer, and the one for its processor."""
    classes = {}
    if (staging / "tokenizer_config.json").is_file():
        classes["tokenizer"] = "AutoTokenizer"
    if (staging / "preprocessor_config.json").is_file():
        takes_audio = "audio" in model.spec.modalities
        classes["processor"] = "AutoFeatureExtractor" if takes_audio else "AutoImageProcessor"
    return classes


def _auto_class(config: Any, model_class: type) -> str | None:
    """Returns the name of an Auto class that stands for `model_class`, if there is one."""
    if has_own_code(model_class):
        targets = {auto: str(path).rpartition(".")[2] for auto, path in config.auto_map.items()}
    elif is_stock(model_class):
        targets = auto_classes(config.model_type)
    else:
        return None
    candidates = [auto for auto, name in targets.items() if name == model_class.__name__]
    # Any other says more about the task than AutoModelForPreTraining does.
    return min(candidates, key=lambda auto: auto.endswith("PreTraining"), default=None)


def _headgauge_line(model: Attached, staging: Path, folder: Path, options: ModelOptions) -> str:
    """Returns the call of `hg.load` that opens a model from outside transformers."""
    if is_timm_folder(str(staging)):
        return f"model = hg.load({_quoted(folder)})"
    model_args = options.get("model_args")
    comment = ""
    if split_factory(model.name) or model.name.startswith("timm:"):
        name = model.name
    elif source := timm_source(model.module):
        name = f"timm:{source['timm']}"
        model_args = source["arguments"]
    else:
        name = "net.py:build"
        comment = f"  # Name the function that builds your unpruned {type(model.module).__name__}."
    arguments = f"{_quoted(name)}, ckpt={_quoted(folder / WEIGHTS)}"
    if model_args:
        arguments += f", model_args={dict(model_args)!r}"
    return f"model = hg.load({arguments}){comment}"
