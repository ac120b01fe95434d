"""Saves a pruned model's folder, which appears only once the model has been read back from it."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from headgauge.models.attached.library import is_transformers
from headgauge.models.attached.model import Attached
from headgauge.models.loading.exporting import ONNX_FILE, export
from headgauge.models.loading.hub import name_after
from headgauge.models.loading.lines import load_lines
from headgauge.models.loading.load import timm_source
from headgauge.models.loading.precision import Precision, convert_for_storing
from headgauge.models.loading.rewriting import plain_copy, reopened
from headgauge.models.loading.saving import saved
from headgauge.models.loading.source import Source
from headgauge.models.surgery import pruned
from headgauge.models.surgery.record import Record, record_on
from headgauge.options import ModelOptions


@dataclass(frozen=True, kw_only=True)
class Destination:
    """Says where a model is saved, and with which options it is read back."""

    folder: Path
    onnx: bool
    options: ModelOptions
    private: Sequence[Path]  # The files of the run, which the folder neither holds nor names.


@dataclass(frozen=True, kw_only=True, eq=False)
class Shipped:
    """Holds a model that was saved and read back, while its folder is not yet in place."""

    model: Attached  # As read back.
    staging: Path  # The folder under its temporary name. Files may still be added.
    n_bytes: int
    load_lines: tuple[str, ...] = ()  # Python that opens the folder.
    public_load_lines: tuple[str, ...] = ()  # The same from the folder above it.
    onnx_error: float | None = None  # Relative to PyTorch's output, in the Frobenius norm.


def check_shippable(source: Attached, destination: Destination) -> None:
    """Refuses, before the work, a model that cannot be exported."""
    if destination.onnx:
        with tempfile.TemporaryDirectory() as scratch:
            export(plain_copy(source, only=()), Path(scratch, ONNX_FILE), trial=True)


@contextmanager
def shipped(
    source: Attached,
    new: Attached,
    record: Record | None,
    precision: Precision,
    destination: Destination,
) -> Iterator[Shipped]:
    """Saves `new`, which is used up, and yields it as read back. The folder appears on exit."""
    record = record or record_on(new.module)
    folder = destination.folder
    metadata = pruned.metadata_for(record, timm_source(source.module)) if record else {}
    convert_for_storing(new.module, precision)
    with saved(
        new, folder, dtype=precision.dtype, private=destination.private, metadata=metadata
    ) as staging:
        n_bytes = sum(path.stat().st_size for path in staging.glob("*.safetensors"))
        new = reopened(new, staging, destination.options, dtype=source.dtype, use_up=True)
        yield Shipped(
            model=new,
            staging=staging,
            n_bytes=n_bytes,
            onnx_error=export(new, staging / ONNX_FILE) if destination.onnx else None,
            load_lines=load_lines(new, staging, folder, destination.options),
            public_load_lines=load_lines(
                new, staging, Path(folder.resolve().name), destination.options
            ),
        )
    for module in new.module.modules():
        if is_transformers(module):
            name_after(module, Source(str(folder)))
