"""Saves a new model's folder, which appears only once the model has been read back from it."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from headgauge.models.attached.library import is_transformers
from headgauge.models.attached.model import Attached
from headgauge.models.loading.hub import name_after
from headgauge.models.loading.lines import load_lines
from headgauge.models.loading.load import timm_source
from headgauge.models.loading.onnx_files import OnnxFiles
from headgauge.models.loading.precision import Precision, convert_for_storing
from headgauge.models.loading.rewriting import plain_copy, reopened
from headgauge.models.loading.saving import saved
from headgauge.models.loading.source import Source
from headgauge.models.surgery import pruned
from headgauge.models.surgery.record import record_on
from headgauge.options import ModelOptions


@dataclass(frozen=True, kw_only=True)
class Destination:
    """Says where a model is saved, and with which options it is read back."""

    folder: Path
    options: ModelOptions
    private: Sequence[Path]  # The files of the run, which the folder neither holds nor names.
    onnx: bool = False
    int8: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Shipped:
    """Holds a model that was saved and read back, while its folder is not yet in place."""

    model: Attached  # As read back.
    staging: Path  # The folder under its temporary name. Files may still be added.
    n_bytes: int
    load_lines: tuple[str, ...] = ()  # Python that opens the folder.
    public_load_lines: tuple[str, ...] = ()  # The same from the folder above it.
    onnx_files: OnnxFiles | None = None


@contextmanager
def exported(model: Attached, *, int8: bool) -> Iterator[OnnxFiles]:
    """Yields ONNX files of a model in a scratch folder, or refuses one that cannot be exported."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield OnnxFiles.write(plain_copy(model, only=()), Path(scratch), int8=int8)


@contextmanager
def shipped(
    source: Attached,
    new: Attached,
    precision: Precision,
    destination: Destination,
    name_in_source: Callable[[str], str] = str,
) -> Iterator[Shipped]:
    """Saves `new`, which is made of `source` and is used up, and yields it as read back.

    The folder appears on exit. `name_in_source` gives the former name of a tensor that has moved.
    """
    record = record_on(new.module)
    folder = destination.folder
    metadata = pruned.metadata_for(record, timm_source(source.module)) if record else {}
    convert_for_storing(new.module, precision, name_in_source)
    with saved(
        new, folder, dtype=precision.dtype, private=destination.private, metadata=metadata
    ) as staging:
        n_bytes = sum(path.stat().st_size for path in staging.glob("*.safetensors"))
        new = reopened(new, staging, destination.options, dtype=source.dtype, use_up=True)
        files = OnnxFiles.write(new, staging, int8=destination.int8) if destination.onnx else None
        yield Shipped(
            model=new,
            staging=staging,
            n_bytes=n_bytes,
            onnx_files=files,
            load_lines=load_lines(new, staging, folder, destination.options),
            public_load_lines=load_lines(
                new, staging, Path(folder.resolve().name), destination.options
            ),
        )
    for module in new.module.modules():
        if is_transformers(module):
            name_after(module, Source(str(folder)))
