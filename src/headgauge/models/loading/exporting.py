"""A model as an ONNX file, checked against PyTorch with onnxruntime."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.errors import CheckFailed, HeadgaugeError, Unsupported, cause
from headgauge.models.attached.library import has_towers, is_transformers, transformers_call
from headgauge.models.attached.model import Attached
from headgauge.models.attached.sentences import read_recipe
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.loading.opening import reattach
from headgauge.spelling import option
from headgauge.tasks import Targets
from headgauge.tolerances import relative_error

ONNX_FILE = "model.onnx"
_TOLERANCE = 1e-3
# Batch sizes, and lengths in twelfths of the example's. The first is traced, the others checked.
_SHAPES = ((2, 9), (1, 5), (3, 14))
_LENGTH_AXES = {
    "input_ids": (-1, "sequence_length"),
    "attention_mask": (-1, "sequence_length"),
    "token_type_ids": (-1, "sequence_length"),
    "features": (1, "sequence_length"),
    "input_values": (1, "num_samples"),
    "decoder_input_ids": (-1, "decoder_sequence_length"),
}


class _Graph(nn.Module):
    """The model as a function from named tensors to named tensors."""

    def __init__(self, model: Attached) -> None:
        super().__init__()
        self.model, self.embeds = model.module, model.spec.task.targets is Targets.NONE
        self.run, self.recipe = model.run, None
        if is_transformers(model.module) and self.embeds and "input_ids" in model.example:
            self.recipe = read_recipe(model.module.config, required=True)[0]

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        if not is_transformers(self.model):
            return {"embedding" if self.embeds else "logits": self.run(inputs)}
        model: Any = self.model.base_model if self.recipe else self.model
        whole = model(**inputs) if has_towers(model) else transformers_call(model)(inputs)
        outputs = {name: value for name, value in whole.items() if isinstance(value, Tensor)}
        if self.recipe:
            mask = inputs.get("attention_mask")
            outputs["sentence_embedding"] = self.recipe(outputs["last_hidden_state"], mask)
        return outputs


def export(model: Attached, path: Path, *, trial: bool = False) -> float:
    """Write the file in float32, and return its error. A `trial` saves the time of optimising."""
    packages = ("onnx", "onnxscript", "onnxruntime")
    if lacking := [name for name in packages if not importlib.util.find_spec(name)]:
        raise HeadgaugeError(
            f"{option('onnx', True)} needs {', '.join(lacking)}; run "
            "`pip install 'headgauge[onnx]'`."
        )
    cpu, name = torch.device("cpu"), type(model.module).__name__
    if model.dtype != torch.float32 or model.device != cpu:
        model = reattach(model, independent_copy(model.module, dtype=torch.float32, device=cpu))
    traced, *others = (_inputs(model, *shape) for shape in _SHAPES)
    try:
        with model.evaluating(), _quiet():
            graph = _Graph(model).train(False)
            expected = [graph(inputs) for inputs in others]
            _write(graph, traced, list(expected[0]), path, optimize=not trial)
            error = _error(path, others, expected)
    except (HeadgaugeError, MemoryError):
        raise
    except Exception as failure:  # The exporter and the runtime raise kinds of their own.
        raise Unsupported(
            f"{name} cannot be exported for any batch size and length "
            f"({cause(failure.__cause__ or failure)}); leave out {option('onnx', True)}."
        ) from failure
    if not error <= _TOLERANCE:
        raise (Unsupported if trial else CheckFailed)(
            f"Exported, {name} gives outputs that are off by {error:.2g}; leave out "
            f"{option('onnx', True)}."
        )
    return error


def _inputs(model: Attached, n_rows: int, twelfths: int) -> Inputs:
    """Like the model's example. Each row but the first is padded."""
    generator, spec, inputs = torch.Generator().manual_seed(n_rows), model.spec, {}
    for key, like in model.example.items():
        shape = [n_rows, *like.shape[1:]]
        if key in _LENGTH_AXES:
            axis = _LENGTH_AXES[key][0]
            longest = shape[axis] * 2 if key == "input_values" else spec.max_length or 1 << 30
            shape[axis] = min(max(shape[axis] * twelfths // 12, 2), longest)
        drawn = torch.randint(like.numel(), shape, generator=generator)
        values = like.cpu().flatten()[drawn]
        inputs[key] = values.float() if like.is_floating_point() else values
    ids = inputs.get("input_ids")
    if ids is not None and (is_transformers(model.module) or _needs_mask(model)):
        lengths = (ids.shape[-1] - torch.arange(n_rows)).clamp_min(1)
        real = torch.arange(ids.shape[-1]) < lengths.view(-1, *[1] * (ids.ndim - 1))
        inputs["attention_mask"] = real.expand_as(ids).long().contiguous()
        if spec.takes_segments:
            inputs["token_type_ids"] = torch.randint(2, ids.shape, generator=generator)
    return inputs


def _needs_mask(model: Attached) -> bool:
    return model.spec.takes_padding and not model.spec.task.causal


def _write(
    graph: _Graph, inputs: Inputs, outputs: list[str], path: Path, *, optimize: bool
) -> None:
    axes = {key: {0: "batch_size"} for key in inputs}
    for key in inputs.keys() & _LENGTH_AXES.keys():
        axis, name = _LENGTH_AXES[key]
        axes[key][axis % inputs[key].ndim] = name
    if "pixel_values" in inputs and has_towers(graph.model):
        axes["pixel_values"] = {0: "image_batch_size"}
    program = torch.onnx.export(
        graph,
        kwargs={"inputs": inputs},
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes={"inputs": axes},
        dynamo=True,
        optimize=optimize,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold tracebacks, with the paths of this machine.
    program.save(path)  # Large weights go beside it, in model.onnx.data.


def _error(path: Path, batches: list[Inputs], expected: list[dict[str, Tensor]]) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    errors: list[float] = []
    for inputs, outputs in zip(batches, expected, strict=True):
        found = session.run(list(outputs), {key: value.numpy() for key, value in inputs.items()})
        errors += map(relative_error, map(torch.from_numpy, found), outputs.values())
    return float(torch.tensor(errors).max())


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's remarks concern its own workings. What matters is checked here."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(level)
