"""Exports a model as an ONNX file, and checks that against PyTorch with onnxruntime."""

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
from headgauge.errors import HeadgaugeError, Unsupported, first_line
from headgauge.models.attached.library import has_towers, is_transformers, transformers_call
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.hooking.tracing import hooks_firing
from headgauge.models.loading.opening import reattach
from headgauge.spelling import option
from headgauge.tasks import Targets
from headgauge.tolerances import pass_tolerance, relative_error

# onnxruntime fuses and approximates operations, which goes beyond another order of rounding.
_MAX_ERROR = 5 * pass_tolerance(torch.float32)
# Each shape is a batch size, and a length in twelfths of the example's.
_TRACED_SHAPE = (2, 9)
_CHECKED_SHAPES = ((1, 5), (3, 14))
# For each input whose length may vary, these are the axis and its name in the file.
_LENGTH_AXES = {
    "input_ids": (-1, "sequence_length"),
    "attention_mask": (-1, "sequence_length"),
    "token_type_ids": (-1, "sequence_length"),
    "features": (1, "sequence_length"),
    "input_values": (1, "num_samples"),
    "decoder_input_ids": (-1, "decoder_sequence_length"),
}


class _Exportable(nn.Module):
    """Presents the model as a function from named tensors to named tensors."""

    def __init__(self, model: Attached) -> None:
        super().__init__()
        self.model = model.module
        self.run = model.run
        self.embeds = model.spec.task.targets is Targets.NONE
        self.embeds_sentences = model.spec.prepare_text is not None

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        if not is_transformers(self.model):
            embedding = "sentence_embedding" if self.embeds_sentences else "embedding"
            return {embedding if self.embeds else "logits": self.run(inputs)}
        model: Any = self.model
        if self.embeds_sentences:
            return self._with_sentence_embedding(inputs)
        returned = model(**inputs) if has_towers(model) else transformers_call(model)(inputs)
        outputs = {name: value for name, value in returned.items() if isinstance(value, Tensor)}
        # The embedding under a task head, or of towers, is none of the model's own outputs.
        if self.embeds and (has_towers(model) or "logits" in outputs):
            outputs["embedding"] = self.run(inputs)
        return outputs

    def _with_sentence_embedding(self, inputs: Inputs) -> dict[str, Tensor]:
        """Returns the transformer's outputs and the embedding that is made of them, in one pass."""
        outputs: dict[str, Tensor] = {}
        model: Any = self.model

        def keep(_module: nn.Module, _args: Any, returned: Any) -> None:
            outputs.update({k: v for k, v in returned.items() if isinstance(v, Tensor)})

        with model.base_model.register_forward_hook(keep), hooks_firing([model.base_model]):
            embedding = self.run(inputs)
        return outputs | {"sentence_embedding": embedding}


def export(model: Attached, path: Path) -> float:
    """Writes the file in float32, and returns the relative error of its outputs."""
    packages = ("onnx", "onnxscript", "onnxruntime")
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise HeadgaugeError(
            f"{option('onnx', True)} needs {', '.join(missing)}; run "
            "`pip install 'headgauge[onnx]'`."
        )
    class_name = type(model.module).__name__
    cpu = torch.device("cpu")
    if model.dtype != torch.float32 or model.device != cpu:
        model = reattach(model, independent_copy(model.module, dtype=torch.float32, device=cpu))
    traced_inputs = _random_inputs(model, *_TRACED_SHAPE)
    checked_inputs = [_random_inputs(model, *shape) for shape in _CHECKED_SHAPES]
    try:
        with model.evaluating(), _quiet():
            exportable = _Exportable(model).train(False)
            expected = [exportable(inputs) for inputs in checked_inputs]
            _write(exportable, traced_inputs, list(expected[0]), path)
            error = _largest_error(path, checked_inputs, expected)
    except (HeadgaugeError, MemoryError):
        raise
    except Exception as failure:  # The exporter and the runtime raise kinds of their own.
        raise Unsupported(
            f"{class_name} cannot be exported for any batch size and length "
            f"({first_line(failure.__cause__ or failure)}); leave out {option('onnx', True)}."
        ) from failure
    if not error <= _MAX_ERROR:
        raise Unsupported(
            f"Exported, {class_name} gives outputs that are off by {error:.2g}; leave out "
            f"{option('onnx', True)}."
        )
    return error


def _random_inputs(model: Attached, n_rows: int, twelfths: int) -> Inputs:
    """Returns inputs of that shape, drawn from the example's. Each row but the first is padded."""
    generator = torch.Generator().manual_seed(n_rows)
    inputs = {}
    for key, example in model.example.items():
        shape = [n_rows, *example.shape[1:]]
        if key in _LENGTH_AXES:
            axis, _ = _LENGTH_AXES[key]
            shape[axis] = max(shape[axis] * twelfths // 12, 2)
            if model.spec.max_length and key != "input_values":  # It counts no audio samples.
                shape[axis] = min(shape[axis], model.spec.max_length)
        places = torch.randint(example.numel(), shape, generator=generator)
        values = example.cpu().flatten()[places]
        inputs[key] = values.float() if example.is_floating_point() else values
    ids = inputs.get("input_ids")
    if ids is not None and _takes_mask(model):
        lengths = (ids.shape[-1] - torch.arange(n_rows)).clamp_min(1)
        is_real = torch.arange(ids.shape[-1]) < lengths.view(-1, *[1] * (ids.ndim - 1))
        inputs["attention_mask"] = is_real.expand_as(ids).long().contiguous()
        if model.spec.takes_segments:
            inputs["token_type_ids"] = torch.randint(2, ids.shape, generator=generator)
    return inputs


def _takes_mask(model: Attached) -> bool:
    if is_transformers(model.module):
        return True
    return model.spec.takes_padding and not model.spec.task.causal


def _write(exportable: _Exportable, inputs: Inputs, output_names: list[str], path: Path) -> None:
    free_axes = {key: {0: "batch_size"} for key in inputs}
    for key in inputs.keys() & _LENGTH_AXES.keys():
        axis, name = _LENGTH_AXES[key]
        free_axes[key][axis % inputs[key].ndim] = name
    if "pixel_values" in inputs and has_towers(exportable.model):
        free_axes["pixel_values"] = {0: "image_batch_size"}
    program = torch.onnx.export(
        exportable,
        kwargs={"inputs": inputs},
        input_names=list(inputs),
        output_names=output_names,
        dynamic_shapes={"inputs": free_axes},
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold tracebacks, with the paths of the user's machine.
        for value in node.outputs:  # The exporter names them after operations, such as "embedding".
            if value.name in output_names and not value.is_graph_output():
                value.name = f"inner_{value.name}"
    program.save(path)  # Large weights go beside it, in model.onnx.data.


def quantise(path: Path, target: Path) -> None:
    """Writes the file at `path` with 8-bit weights. Activations are rounded as the model runs."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load(path)
    del graph.graph.value_info[:]  # The quantiser transposes weights, and trips over their shapes.
    with _quiet():
        quantize_dynamic(
            graph,
            target,
            op_types_to_quantize=["MatMul", "Gather"],  # Convolutions would get slower.
            per_channel=True,
            reduce_range=True,  # Otherwise sums overflow on processors without VNNI instructions.
            use_external_data_format=path.with_name(f"{path.name}.data").exists(),
        )


def open_session(path: Path) -> Any:
    """Opens the file in onnxruntime, with as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Only fatal errors are printed.
    # Threads that spin between calls would slow whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _largest_error(path: Path, batches: list[Inputs], expected: list[dict[str, Tensor]]) -> float:
    """Runs the file on each batch, and returns the largest relative error of any output."""
    session = open_session(path)
    errors = []
    for inputs, outputs in zip(batches, expected, strict=True):
        arrays = session.run(list(outputs), {key: value.numpy() for key, value in inputs.items()})
        for array, output in zip(arrays, outputs.values(), strict=True):
            errors.append(relative_error(torch.from_numpy(array), output))
    return float(torch.tensor(errors).max())  # Python's `max` could pass over a NaN.


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the exporter, whose remarks concern its own workings. We check what matters."""
    level = logging.root.manager.disable
    sink = io.StringIO()
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(level)
