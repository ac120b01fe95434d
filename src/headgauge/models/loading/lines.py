"""The lines of Python that open a saved folder."""

from pathlib import Path
from typing import Any

from headgauge.models.attached.library import is_sentence_transformer, is_transformers
from headgauge.models.attached.model import Attached
from headgauge.models.loading.exporting import ONNX_FILE
from headgauge.models.loading.load import is_state_folder, split_factory, timm_source
from headgauge.models.loading.saving import WEIGHTS
from headgauge.models.surgery.modeling_pruned import auto_classes, has_own_code, is_stock
from headgauge.options import ModelOptions
from headgauge.tasks import Targets

_PREPARERS = {  # By the file that each reads.
    "tokenizer_config.json": ("tokenizer", "AutoTokenizer"),
    "preprocessor_config.json": ("processor", "AutoImageProcessor"),
}


def load_lines(
    model: Attached, draft: Path, folder: Path, options: ModelOptions
) -> tuple[str, ...]:
    """For `model`, as read back from `draft`, once that has become `folder`."""
    module: Any = model.module
    path, needs_code = _quoted(folder), any(draft.glob("*.py"))
    arguments = path + ", trust_remote_code=True" * needs_code
    pools = (draft / "modules.json").is_file() and model.spec.task.targets is Targets.NONE
    if is_sentence_transformer(module) or (pools and not _bypasses_code(module)):
        lines = [
            "from sentence_transformers import SentenceTransformer",
            f"model = SentenceTransformer({arguments})",
        ]
    elif is_transformers(module):
        lines = _transformers_lines(model, draft, path, arguments)
    else:
        lines = ["import headgauge as hg", _own_line(model, draft, folder, options)]
    if (draft / ONNX_FILE).is_file():
        session = f"session = onnxruntime.InferenceSession({_quoted(folder / ONNX_FILE)})"
        lines += ["import onnxruntime", session]
    return tuple(lines)


def _quoted(text: str | Path) -> str:
    literal = repr(text.as_posix() if isinstance(text, Path) else text)
    return literal if '"' in literal else f'"{literal[1:-1]}"'


def _bypasses_code(module: Any) -> bool:
    """sentence-transformers builds the encoder of an encoder-decoder from the stock class."""
    return hasattr(module, "stock_class") and type(module).__name__.endswith("EncoderModel")


def _transformers_lines(model: Attached, draft: Path, path: str, arguments: str) -> list[str]:
    module: Any = model.module
    is_cut, kind = hasattr(module, "stock_class"), getattr(module, "stock_class", type(module))
    preparers = dict(pair for file, pair in _PREPARERS.items() if (draft / file).is_file())
    if "processor" in preparers and "audio" in model.spec.modalities:
        preparers["processor"] = "AutoFeatureExtractor"
    imports, names = [], list(preparers.values())
    if auto := _auto_class(module.config, kind):
        names, opening = [auto, *names], f"{auto}.from_pretrained({arguments})"
    else:
        home = "transformers" if is_stock(kind) else kind.__module__
        imports = [f"from {home} import {kind.__name__}"] * (home != "__main__")
        imports += ["from headgauge.pruned_v1 import pruned_class"] * is_cut
        own = f"pruned_class({kind.__name__})" if is_cut else kind.__name__
        opening = f"{own}.from_pretrained({path})"
    imports += [f"from transformers import {', '.join(sorted(names))}"] * bool(names)
    prepared = [f"{name} = {auto}.from_pretrained({arguments})" for name, auto in preparers.items()]
    return [*imports, f"model = {opening}", *prepared]


def _auto_class(config: Any, kind: type) -> str | None:
    if has_own_code(kind):
        served = {auto: str(to).rpartition(".")[2] for auto, to in config.auto_map.items()}
    else:
        served = auto_classes(config.model_type) if is_stock(kind) else {}
    fitting = [auto for auto, name in served.items() if name == kind.__name__]
    return min(fitting, key=lambda auto: auto.endswith("PreTraining"), default=None)


def _own_line(model: Attached, draft: Path, folder: Path, options: ModelOptions) -> str:
    if is_state_folder(str(draft)):
        return f"model = hg.load({_quoted(folder)})"
    name, arguments, remark = model.name, options.get("model_args"), ""
    if not (split_factory(name) or name.startswith("timm:")):
        if timm := timm_source(model.module):
            name, arguments = f"timm:{timm['timm']}", timm["arguments"]
        else:
            name = "net.py:build"
            remark = (
                f"  # Name the function that builds your unpruned {type(model.module).__name__}."
            )
    more = f", model_args={dict(arguments)!r}" if arguments else ""
    return f"model = hg.load({_quoted(name)}, ckpt={_quoted(folder / WEIGHTS)}{more}){remark}"
