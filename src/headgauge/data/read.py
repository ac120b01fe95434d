"""Whatever a user passes as data, to a data set."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from PIL import Image

from headgauge.batch import InputSpec, Modality
from headgauge.data.dataset import DataOptions, Dataset, Examples
from headgauge.data.examples.arrays import from_array
from headgauge.data.examples.ready import from_batches, from_records
from headgauge.data.examples.shards import read_shard
from headgauge.data.examples.texts import build_examples
from headgauge.data.modality import require_text, what_to_pass
from headgauge.data.sources import objects as sources
from headgauge.data.sources.conll import CONLL_SUFFIXES, conll_records, is_conll
from headgauge.data.sources.files import files_in
from headgauge.data.sources.hub import usual_split
from headgauge.data.sources.table_files import TABLE_SUFFIXES, plain_name
from headgauge.data.tables import names
from headgauge.data.tables.cells import is_blank
from headgauge.data.tables.columns import known_names
from headgauge.data.tables.rows import read_rows
from headgauge.data.text import read_sample, read_text
from headgauge.data.tokens import read_npy
from headgauge.errors import HeadgaugeError, Unsupported
from headgauge.files import PathLike
from headgauge.spelling import option
from headgauge.tasks import Targets

_TEXT_SUFFIXES = (".txt", ".md")
_FILE_SUFFIXES = (*_TEXT_SUFFIXES, ".npy", ".bin", *TABLE_SUFFIXES, *CONLL_SUFFIXES)
_MEDIA_SUFFIXES: dict[Modality, tuple[str, ...]] = {
    "image": (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    "audio": (".wav",),
}


class _Indexed(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


# A path or `hf:NAME`; or strings, pictures, records, a table, a tensor, or batches.
Data: TypeAlias = PathLike | Iterable[Any] | _Indexed


def check_exists(data: Data | None) -> None:
    """Refuse a path that no model could read. This needs no model, and opens nothing."""
    if not isinstance(data, str | os.PathLike) or (isinstance(data, str) and data[:3] == "hf:"):
        return
    path = Path(data)
    if not os.path.exists(data):  # noqa: PTH110 (pathlib raises on a name that is too long)
        raise HeadgaugeError(f"There is no file or folder {data!s:.200}.")
    if not os.access(path, os.R_OK):
        raise HeadgaugeError(f"Cannot read {path}: Permission denied.")
    if path.is_dir():
        return
    if not path.stat().st_size:
        raise HeadgaugeError(f"{path} is empty.")
    if path.suffix.lower() not in _FILE_SUFFIXES:
        known = ", ".join(_FILE_SUFFIXES)
        raise HeadgaugeError(
            f"{path} is not a kind of file that can be read ({known}, or a folder)."
        )


def read_data(data: Data | None, spec: InputSpec, options: DataOptions) -> Dataset:
    try:
        examples = _read(data, spec, options)
        if examples.columns is None and any(options.named.values()):
            examples = examples.noting(
                f"The columns that were named are ignored: {examples.source} is not read by them."
            )
        if options.batch_size and options.limit and 0 < examples.size < options.limit:
            examples = examples.noting(
                f"{options.limit:,} examples were asked for; there are {examples.size:,}."
            )
        return Dataset(
            get=examples.get,
            size=examples.size,
            spec=spec,
            source=examples.source,
            notes=list(examples.notes),
            max_rows=options.batch_size,
            columns=examples.columns,
            unused_columns=examples.unused_columns,
            answers=examples.answers,
            other_spacing=partial(Dataset.of, examples.other_spacing, spec, examples.source)
            if examples.other_spacing
            else None,
        )
    except OSError as error:
        raise HeadgaugeError(f"Cannot read {error.filename or data}: {error.strerror}.") from error


def _read(data: Any, spec: InputSpec, options: DataOptions) -> Examples:
    if data is None:
        if "text" not in spec.modalities:
            raise Unsupported(f"This needs data: pass {what_to_pass(spec)} as {option('data')}.")
        return read_sample(spec, options)
    if isinstance(data, str) and data.startswith("hf:"):
        return _read_table(sources.hub_table(data), spec, options)
    if isinstance(data, str | os.PathLike):
        check_exists(data)
        path = Path(data)
        return (_read_folder if path.is_dir() else _read_file)(path, spec, options)
    return _read_object(data, spec, options)


def _read_object(data: Any, spec: InputSpec, options: DataOptions) -> Examples:
    if isinstance(data, torch.Tensor):
        data = (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)
    if isinstance(data, np.ndarray) and data.dtype.kind not in "OUT":
        return from_array(data, "the tensor", spec, options)
    if sources.is_frame(data):
        return _read_table(sources.frame_table(data), spec, options, ready_first=True)
    if sources.is_data_set(data):
        return _read_table(sources.data_set_table(data), spec, options, ready_first=True)
    if isinstance(data, Mapping) and data and all(map(sources.is_data_set, data.values())):
        split, notes = usual_split(data)
        return _read_object(data[split], spec, options).noting(*notes)
    is_pair = isinstance(data, tuple) and len(data) == 2 and all(hasattr(x, "shape") for x in data)
    listed = isinstance(data, list | tuple) and not is_pair
    if is_pair or isinstance(data, Mapping | Image.Image):
        data = [data]
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise HeadgaugeError(f"A {type(data).__name__} cannot be used as data.")
    rest = iter(data)
    first = [*itertools.islice(rest, 1)]
    items = itertools.chain(first, rest)
    if first and (sources.is_raw(first[0]) or is_blank(first[0])):
        table = sources.item_table(
            items, batched=not listed, words=spec.task.targets is Targets.TAGS
        )
        return _read_table(table, spec, options)
    return from_batches(data if isinstance(data, list | tuple) else items, spec, options)


def _read_table(
    table: sources.Table, spec: InputSpec, options: DataOptions, *, ready_first: bool = False
) -> Examples:
    """A table may hold both ready inputs and their text. `ready_first` prefers the inputs."""
    first = [*itertools.islice(table.records, 1)]
    table = replace(table, records=itertools.chain(first, table.records))
    cells = first[0].cells if first else {}
    # "features" is a usual name for other things too.
    ready = any(not isinstance(cells[key], str) for key in cells.keys() & sources.READY_INPUTS)
    has_text = {*map(plain_name, cells)} & {*names.TEXT, "prompt", "messages", "image"}
    preferred = ready_first and cells.keys() & {"input_ids", "pixel_values"}
    if ready and options.named.keys() <= {"label"} and (preferred or not has_text):
        return from_records(table, spec, options)
    return build_examples(read_rows(table, spec, options), spec, options)


def _read_folder(path: Path, spec: InputSpec, options: DataOptions) -> Examples:
    for modality, suffixes in _MEDIA_SUFFIXES.items():
        if modality in spec.modalities and (files := files_in(path, suffixes)):
            known, audio = known_names(options), modality == "audio"
            takes_classes = spec.task.targets is Targets.CLASS
            column = (options.named.get("label") or "label") if takes_classes else None
            table = sources.folder_table(path, files, known, class_column=column, audio=audio)
            return _read_table(table, spec, options)
    if "text" in spec.modalities and (files := files_in(path, _TEXT_SUFFIXES)):
        return read_text(files, str(path), spec, options)
    raise HeadgaugeError(
        f"The folder {path} holds nothing that this model reads; pass {what_to_pass(spec)}."
    )


def _read_file(path: Path, spec: InputSpec, options: DataOptions) -> Examples:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return from_array(read_npy(path), str(path), spec, options)
    tags = spec.task.targets is Targets.TAGS
    if suffix in CONLL_SUFFIXES and not tags:
        raise HeadgaugeError(f"{path} holds tagged words, and this model does not tag tokens.")
    if suffix in CONLL_SUFFIXES or (
        tags and suffix in (".txt", ".tsv") and is_conll(path, spec.class_names or ())
    ):
        return _read_table(sources.Table(str(path), conll_records(path)), spec, options)
    if suffix in TABLE_SUFFIXES:
        table = sources.file_table(path, known_names(options), words=tags)
        return _read_table(table, spec, options)
    require_text(path, spec)
    if suffix == ".bin":
        return read_shard(path, spec, options)
    return read_text([path], str(path), spec, options)
