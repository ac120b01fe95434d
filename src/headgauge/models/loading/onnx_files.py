"""Writes a model's ONNX files, and runs them in onnxruntime in the place of the model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headgauge.batch import Inputs
from headgauge.models.attached.library import is_transformers
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import forward_as
from headgauge.models.loading.exporting import export, open_session, quantise
from headgauge.results.pruning import ONNX, ONNX_INT8

FILE_NAMES = {ONNX: "model.onnx", ONNX_INT8: "model_int8.onnx"}
_FINISHED_OUTPUTS = ("sentence_embedding", "embedding")  # Nothing is left to do to these.


@dataclass(frozen=True, eq=False)
class OnnxFiles:
    """Holds the files that were exported from `model`, by the name of their runtime."""

    model: Attached
    paths: dict[str, Path]
    error: float  # Of the float32 file, relative to PyTorch's output.

    @staticmethod
    def write(model: Attached, folder: Path, *, int8: bool) -> "OnnxFiles":
        runtimes = (ONNX, ONNX_INT8) if int8 else (ONNX,)
        paths = {name: folder / FILE_NAMES[name] for name in runtimes}
        error = export(model, paths[ONNX])
        if int8:
            quantise(paths[ONNX], paths[ONNX_INT8])
        return OnnxFiles(model, paths, error)

    def n_bytes(self, runtime: str) -> int:
        """Returns the size of a file, with any weights that lie beside it."""
        path = self.paths[runtime]
        return sum(part.stat().st_size for part in path.parent.glob(f"{path.name}*"))

    def opened(self, runtime: str) -> Attached:
        """Returns the model with a `run` that goes through onnxruntime. It cannot be tapped."""
        model = self.model
        session = open_session(self.paths[runtime])
        input_names = [described.name for described in session.get_inputs()]
        all_outputs = [described.name for described in session.get_outputs()]
        output_names = [name for name in all_outputs if name in _FINISHED_OUTPUTS] or all_outputs

        def run(inputs: Inputs) -> Tensor:
            arrays = {name: _as_fed(name, inputs).numpy() for name in input_names}
            results = map(torch.from_numpy, session.run(output_names, arrays))
            outputs = dict(zip(output_names, results, strict=True))
            if output_names[0] in _FINISHED_OUTPUTS or not is_transformers(model.module):
                return outputs[output_names[0]]
            return _read_out(model, inputs, outputs)

        return replace(model, run=run)


def _as_fed(name: str, inputs: Inputs) -> Tensor:
    """Returns an input as the file takes it. A batch omits a mask or types that say nothing."""
    if name not in inputs:
        return torch.full_like(inputs["input_ids"], name == "attention_mask").cpu()
    tensor = inputs[name].cpu()
    return tensor.float() if tensor.is_floating_point() else tensor


def _read_out(model: Attached, inputs: Inputs, outputs: dict[str, Tensor]) -> Tensor:
    """Lets the model's usual call pick or pool its result, from `outputs` and not from a pass."""
    from transformers.utils import ModelOutput

    def answer(*_args: Any, **_kwargs: Any) -> Any:
        return ModelOutput({name: tensor.to(model.device) for name, tensor in outputs.items()})

    with forward_as(model.module, answer):
        return model.run(inputs)
