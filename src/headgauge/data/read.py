"""Reads whatever a user passes as data into a `Dataset`, by choosing its source."""

import os
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from PIL import Image

from headgauge.batch import InputSpec, Modality
from headgauge.data.dataset import Dataset, Examples
from headgauge.data.examples.arrays import from_array
from headgauge.data.examples.shards import read_shard
from headgauge.data.limits import cutting_texts_as, limits_of
from headgauge.data.modality import require_text, what_to_pass
from headgauge.data.options import DataOptions
from headgauge.data.readers import reader_for
from headgauge.data.readers.base import TaskReader
from headgauge.data.readers.ready import ReadyTableReader, holds_ready_inputs, read_batches
from headgauge.data.sources.conll import CONLL_SUFFIXES, conll_table, looks_like_conll
from headgauge.data.sources.files import files_in
from headgauge.data.sources.hub import data_set_table, hub_table, is_data_set, usual_split
from headgauge.data.sources.loaders import sampled_before_loading
from headgauge.data.sources.objects import (
    TEXT_DTYPE_KINDS,
    frame_table,
    is_frame,
    is_raw,
    item_table,
)
from headgauge.data.sources.records import RawTable, is_chat, peek
from headgauge.data.sources.table_files import TABLE_FORMATS, file_table, folder_table
from headgauge.data.tables.typed import read_table
from headgauge.data.text import read_sample, read_text
from headgauge.data.tokens import read_npy
from headgauge.errors import HeadgaugeError, Unsupported
from headgauge.files import PathLike
from headgauge.spelling import option

_TEXT_SUFFIXES = (".txt", ".md")
_FILE_SUFFIXES = (*_TEXT_SUFFIXES, ".npy", ".bin", *TABLE_FORMATS, *CONLL_SUFFIXES)
_MEDIA_SUFFIXES: dict[Modality, tuple[str, ...]] = {
    "image": (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    "audio": (".wav",),
}


class _Indexed(Protocol):
    """Stands for anything with numbered items, such as a map-style data set of PyTorch."""

    def __getitem__(self, index: Any, /) -> Any: ...


# A path or `hf:NAME`; or strings, pictures, records, a table, a tensor, or batches.
Data: TypeAlias = PathLike | Iterable[Any] | _Indexed


def check_exists(data: Data | None) -> None:
    """Refuses a path that no model could read. This needs no model, and opens nothing."""
    if not isinstance(data, str | os.PathLike) or _is_hub_name(data):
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
        suffixes = ", ".join(_FILE_SUFFIXES)
        raise HeadgaugeError(
            f"{path} is not a kind of file that can be read ({suffixes}, or a folder)."
        )


def read_data(data: Data | None, spec: InputSpec, options: DataOptions) -> Dataset:
    """Reads data for the model that `spec` describes. None stands for the bundled sample."""
    try:
        with cutting_texts_as(spec.tokenizer, limits_of(spec.tokenizer)):
            examples = _read(data, reader_for(spec, options))
            return _checked_dataset(examples, spec, options)
    except OSError as error:
        raise HeadgaugeError(f"Cannot read {error.filename or data}: {error.strerror}.") from error


def _checked_dataset(examples: Examples, spec: InputSpec, options: DataOptions) -> Dataset:
    notes = list(examples.notes)
    if examples.columns is None and any(options.named.values()):
        notes.append(
            f"The columns that were named are ignored: {examples.source} is not read by them."
        )
    if options.batch_size and options.limit and 0 < examples.size < options.limit:
        notes.append(f"{options.limit:,} examples were asked for; there are {examples.size:,}.")
    other_spacing = None
    if examples.other_spacing:
        other_spacing = partial(Dataset.of, examples.other_spacing, spec, examples.source)
    return Dataset(
        get=examples.get,
        size=examples.size,
        spec=spec,
        source=examples.source,
        notes=notes,
        max_rows=options.batch_size,
        columns=examples.columns,
        unused_columns=examples.unused_columns,
        answers=examples.answers,
        are_plain_prompts=examples.are_plain_prompts,
        other_spacing=other_spacing,
    )


def _is_hub_name(data: Any) -> bool:
    return isinstance(data, str) and data.startswith("hf:")


def _read(data: Any, reader: TaskReader) -> Examples:
    spec = reader.spec
    if data is None:
        if "text" not in spec.modalities:
            raise Unsupported(f"This needs data: pass {what_to_pass(spec)} as {option('data')}.")
        return read_sample(spec, reader.options)
    if _is_hub_name(data):
        return _read_table(hub_table(data), reader)
    if isinstance(data, str | os.PathLike):
        check_exists(data)
        path = Path(data)
        return _read_folder(path, reader) if path.is_dir() else _read_file(path, reader)
    return _read_object(data, reader)


def _read_table(table: RawTable, reader: TaskReader, *, prefer_ready: bool = False) -> Examples:
    """Reads a table by its text or by its tensors. `prefer_ready` decides where it has both."""
    first, records = peek(table.records, 1)
    table = replace(table, records=records)
    if first and holds_ready_inputs(first[0], reader.options, prefer_ready=prefer_ready):
        return read_table(table, ReadyTableReader(first[0], reader))
    return read_table(table, reader)


def _read_file(path: Path, reader: TaskReader) -> Examples:
    spec = reader.spec
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return from_array(read_npy(path), str(path), spec, reader.options)
    if _is_conll(path, reader):
        return _read_table(conll_table(path), reader)
    if suffix in TABLE_FORMATS:
        return _read_table(file_table(path, reader.hints), reader)
    require_text(path, spec)
    if suffix == ".bin":
        return read_shard(path, spec, reader.options)
    return read_text([path], str(path), spec, reader.options)


def _is_conll(path: Path, reader: TaskReader) -> bool:
    """Tells whether a file holds tagged words. One that says so is refused for other tasks."""
    suffix = path.suffix.lower()
    takes_words = bool(reader.word_columns)
    if suffix in CONLL_SUFFIXES:
        if not takes_words:
            raise HeadgaugeError(f"{path} holds tagged words, and this model does not tag tokens.")
        return True
    may_be_conll = takes_words and suffix in (".txt", ".tsv")
    return may_be_conll and looks_like_conll(path, reader.spec.class_names or ())


def _read_folder(folder: Path, reader: TaskReader) -> Examples:
    spec = reader.spec
    class_column = reader.named.get("label", "label") if reader.subfolders_are_classes else None
    for modality, suffixes in _MEDIA_SUFFIXES.items():
        files = files_in(folder, suffixes) if modality in spec.modalities else []
        if files:
            table = folder_table(
                folder, files, reader.hints, class_column=class_column, is_audio=modality == "audio"
            )
            return _read_table(table, reader)
    files = files_in(folder, _TEXT_SUFFIXES) if "text" in spec.modalities else []
    if not files:
        raise HeadgaugeError(
            f"The folder {folder} holds nothing that this model reads; pass {what_to_pass(spec)}."
        )
    return read_text(files, str(folder), spec, reader.options)


def _read_object(data: Any, reader: TaskReader) -> Examples:
    data = sampled_before_loading(data, reader.spec, reader.options)
    if isinstance(data, torch.Tensor):
        if data.dtype == torch.bfloat16:  # NumPy has no such type.
            data = data.float()
        data = data.numpy(force=True)
    if isinstance(data, np.ndarray) and data.dtype.kind not in TEXT_DTYPE_KINDS:
        return from_array(data, "the tensor", reader.spec, reader.options)
    if is_frame(data):
        return _read_table(frame_table(data), reader, prefer_ready=True)
    if is_data_set(data):
        return _read_table(data_set_table(data), reader, prefer_ready=True)
    if isinstance(data, Mapping) and data and all(is_data_set(split) for split in data.values()):
        split, notes = usual_split(data)
        return _read_object(data[split], reader).noting(*notes)
    return _read_items(data, reader)


def _read_items(data: Any, reader: TaskReader) -> Examples:
    """Reads an iterable of raw items or of ready batches, as its first item shows, or one item."""
    is_list_of_rows = isinstance(data, list | tuple)
    if _is_one_item(data):
        data = [data]
        is_list_of_rows = False
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise HeadgaugeError(
            f"An object of type {type(data).__name__} cannot be used as data; pass "
            f"{what_to_pass(reader.spec)}."
        )
    first, items = peek(data, 1)
    if first and is_raw(first[0]):
        table = item_table(items, reader.hints, may_be_batched=not is_list_of_rows)
        is_stream = not isinstance(data, Sized)
        return _read_table(replace(table, is_stream=is_stream), reader)
    return read_batches(data if isinstance(data, list | tuple) else items, reader)


def _is_one_item(data: Any) -> bool:
    """Tells whether data is a dict, a picture, a chat or one `(inputs, targets)` pair."""
    if is_chat(data) and all(message.keys() & {"content", "value"} for message in data):
        return True
    if isinstance(data, tuple):
        return len(data) == 2 and all(hasattr(half, "shape") for half in data)
    return isinstance(data, Mapping | Image.Image)
