"""Ready batches and tokenised rows, taken apart into examples. Padding is taken off."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headgauge.batch import MAIN, Example, InputSpec, input_key
from headgauge.data.dataset import MAX_EXAMPLES, DataOptions, Examples
from headgauge.data.sources.objects import READY_INPUTS, Table
from headgauge.data.tables.cells import native
from headgauge.data.tables.labels import map_labels
from headgauge.data.tokens import from_ids, next_token, paired
from headgauge.errors import HeadgaugeError, cause, some
from headgauge.spelling import option
from headgauge.tasks import Targets

_IGNORED = -100  # The label that transformers and torch leave out of a loss.
_ENDS = ("start_positions", "end_positions")
# What a table's row may hand to the model or to the metric. Its other columns are the user's own.
_READ_FROM_ROWS = {
    *(*READY_INPUTS, *_ENDS, "attention_mask", "token_type_ids", "decoder_input_ids", "bbox"),
    *("label", "labels", "targets", "mask", "masks"),
}
_BOOKKEEPING = {
    *("id", "idx", "index", "length", "word_ids"),
    *("special_tokens_mask", "offset_mapping", "overflow_to_sample_mapping"),
}


def from_batches(batches: Iterable[Any], spec: InputSpec, options: DataOptions) -> Examples:
    """Each item is a tensor, an `(inputs, targets)` pair or a dict."""
    by_batch = options.batches and not options.batch_size and not isinstance(batches, list | tuple)
    unused: dict[str, None] = {}

    def rows(item: Any) -> Iterator[dict[str, Tensor]]:
        if isinstance(item, Mapping):
            unused.update({k: None for k, v in item.items() if k in _BOOKKEEPING or _is_text(v)})
            item = {key: value for key, value in item.items() if key not in unused}
            _refuse_named_labels(unused, spec)
        return _rows(_as_dict(item, spec))

    items = itertools.islice(batches, options.batches if by_batch else None)
    every = itertools.chain.from_iterable(map(rows, items))
    kept = _first(every, None if by_batch else options.limit, "the batches")
    examples = _examples(kept, "the batches", spec, options)
    return replace(examples, unused_columns=tuple(unused) or None)


def from_records(table: Table, spec: InputSpec, options: DataOptions) -> Examples:
    """A table whose rows are tokenised already, perhaps with their text still beside them."""
    rows = [dict(record.cells) for record in _first(table.records, options.limit, table.source)]
    header = list(rows[0])
    label = options.named.get("label", next((k for k in ("labels", "label") if k in header), ""))
    if label and label not in header:
        raise HeadgaugeError(f"{table.source} has no column {label!r} (found: {some(header, 12)}).")
    if spec.task.targets is Targets.NONE or (
        label and spec.task.predicts_tokens and not np.ndim(rows[0][label])
    ):
        label = ""  # A class, left from the data set's own task.
    read = [key for key in header if key in _READ_FROM_ROWS - {"label", "labels"}]
    labels, notes = [native(row.get(label)) for row in rows], list(table.notes)
    declared = table.class_names.get(label)
    if label and spec.task.takes_labels:
        labels = map_labels(labels, declared, table.source, spec, options, notes)
    if label and (lacking := sum(y is None for y in labels)):
        notes.append(
            f"{lacking:,} of {len(rows):,} rows have no label"
            + ("." if lacking == len(rows) else ", and are skipped.")
        )
    labelled = [
        {key: row.get(key) for key in read} | {"labels": y}
        for row, y in zip(rows, labels, strict=True)
        if y is not None
    ]
    kept = labelled or [{key: row.get(key) for key in read} for row in rows]
    tensors = [{k: _tensor(v) for k, v in _as_dict(row, spec).items()} for row in kept]
    columns = {key: key for key in read if key in READY_INPUTS} | (
        {"label": label} if labelled else {}
    )
    return replace(
        _examples(tensors, table.source, spec, options).noting(*notes),
        columns=columns,
        unused_columns=tuple(k for k in header if k not in (*read, *columns.values())),
    )


def _first(rows: Iterator[Any], limit: int | None, source: str) -> list[Any]:
    kept = list(itertools.islice(rows, limit or MAX_EXAMPLES + 1))
    if len(kept) > MAX_EXAMPLES:
        raise HeadgaugeError(
            f"{source} has over {MAX_EXAMPLES:,} examples; take some with {option('batches')}."
        )
    return kept


def _examples(
    rows: list[dict[str, Tensor]], source: str, spec: InputSpec, options: DataOptions
) -> Examples:
    examples = [_example(row, spec, options.seed, number) for number, row in enumerate(rows)]
    if len({(*one.inputs, *one.masks, one.targets is None) for one in examples}) > 1:
        raise HeadgaugeError("The batches do not all have the same keys.")
    return Examples.of(examples, source)


def _is_text(value: Any) -> bool:
    while isinstance(value, list | tuple | np.ndarray) and np.iterable(value) and len(value):
        value = value[0]
    return isinstance(value, str)


def _refuse_named_labels(unused: Iterable[str], spec: InputSpec) -> None:
    if (
        {"label", "labels"} & {*unused}
        and not spec.task.predicts_tokens
        and spec.task.targets is not Targets.NONE
    ):
        raise HeadgaugeError("The labels of ready batches are text; give the model's numbers.")


def _tensor(value: Any) -> Tensor:
    try:
        # A read-only array, as pandas and Arrow hand out, must be copied.
        own = (
            np.array(value.tolist() if value.dtype == object else value)
            if isinstance(value, np.ndarray)
            else value
        )
        return torch.as_tensor(own).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise HeadgaugeError(
            f"The data holds a {type(value).__name__} where a tensor is needed ({cause(error)})."
        ) from error


def _as_dict(item: Any, spec: InputSpec) -> dict[str, Any]:
    if isinstance(item, Mapping):
        masks = item.get("masks") or ({MAIN: item["mask"]} if "mask" in item else {})
        named = {f"mask:{name}": mask for name, mask in masks.items()}
        named |= {key: value for key, value in item.items() if key not in ("mask", "masks")}
        if "label" in named:
            named.setdefault("labels", named.pop("label"))
        return named
    if isinstance(item, list | tuple) and len(item) == 2 and hasattr(item[0], "shape"):
        x, y = map(_tensor, item)
        shifted = spec.task.causal and not torch.equal(x, y)
        batch = {input_key(x): x, "targets" if shifted else "labels": y}
    else:
        x = _tensor(item)
        batch = {input_key(x): x}
    if x.is_floating_point() and spec.modalities == ("text",):
        raise _no_ids(x)
    return batch


def _no_ids(tensor: Tensor) -> HeadgaugeError:
    return HeadgaugeError(f"The data holds {tensor.dtype} for token ids, which are integers.")


def _rows(batch: dict[str, Any]) -> Iterator[dict[str, Tensor]]:
    """Lists may be of unequal lengths, as a tokenizer gives them without padding."""
    batch = {k: v if isinstance(v, list | tuple) else _tensor(v) for k, v in batch.items()}
    ids = batch.get("input_ids")
    if ids is not None and _length(ids) and _length(ids[0]) is None:  # One example.
        batch = {key: [value] for key, value in batch.items()}
    lengths = {_length(value) for value in batch.values()}
    if len(lengths) != 1 or None in lengths:
        raise HeadgaugeError("The tensors of a batch must all have a row for each example.")
    for row in zip(*batch.values(), strict=True):
        yield dict(zip(batch, map(_tensor, row), strict=True))


def _length(value: Any) -> int | None:
    is_row = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if is_row else None


def _example(row: dict[str, Tensor], spec: InputSpec, seed: int, number: int) -> Example:
    real = row.pop("attention_mask", None)
    row.pop("position_ids", None)  # They follow from the order, once the padding is off.
    row.pop("decoder_attention_mask", None)
    if real is not None:
        by_position = spec.task.scores_positions and not spec.task.has_decoder
        if spec.task.targets is Targets.SPAN:  # Positions count from the first real token.
            for key in row.keys() & _ENDS:
                row[key] = (row[key] - real.long().argmax()).clamp_min(0)
        for key, value in row.items():
            is_input = key in ("input_ids", "token_type_ids", "features")
            if (is_input or by_position) and value.shape[:1] == real.shape:
                row[key] = value[real.bool()]
    masks = {key[5:]: row.pop(key).bool() for key in list(row) if key.startswith("mask:")}
    labels, targets = row.pop("labels", None), row.pop("targets", None)
    for key in [key for key in row if key.endswith("input_ids")]:
        if row[key].is_floating_point():
            raise _no_ids(row[key])
        row[key] = row[key].long()
    for wanted in (labels, targets) if spec.task.predicts_tokens else ():
        if wanted is not None and wanted.is_floating_point():
            raise _no_ids(wanted)

    if spec.task.targets is Targets.SPAN:
        example = _span(row, labels)
    elif spec.task.targets is Targets.TAGS:
        example = _tagged(row, labels, spec)
    elif not spec.task.predicts_tokens:
        example = Example(inputs=row, targets=_class_or_value(labels, spec))
    elif spec.task.has_decoder and labels is not None:
        row.pop("decoder_input_ids", None)
        example = paired(row, labels[labels != _IGNORED], spec)
    elif "input_ids" not in row:
        raise HeadgaugeError(f"A batch for this model needs input_ids (found: {', '.join(row)}).")
    elif labels is not None and labels.shape != row["input_ids"].shape:
        raise HeadgaugeError(
            f"An example has {len(row['input_ids'])} tokens and labels of shape "
            f"{list(labels.shape)}; this model predicts tokens, so give one for each, or none."
        )
    elif labels is None and targets is None:
        example = from_ids(row["input_ids"], spec, seed=seed, number=number)
        example = replace(example, inputs=example.inputs | row | example.inputs)
    else:
        if targets is None and labels is not None:
            has_next = next_token(row["input_ids"]).masks[MAIN]
            causal = spec.task.causal
            targets = labels.roll(-1).where(has_next, _IGNORED) if causal else labels
        assert targets is not None
        example = Example(
            inputs=row, targets=targets.long().clamp_min(0), masks={MAIN: targets >= 0}
        )
    scorable = example.masks[MAIN]
    for name, mask in masks.items():
        if mask.shape != scorable.shape:
            raise HeadgaugeError(
                f"The mask {name!r} has the shape {list(mask.shape)} for one example, and "
                f"{list(scorable.shape)} is needed."
            )
    return replace(example, masks={k: m & scorable for k, m in masks.items()} or example.masks)


def _span(row: dict[str, Tensor], labels: Tensor | None) -> Example:
    ends = [row.pop(key).reshape(-1) for key in _ENDS if key in row]
    targets = torch.cat(ends) if ends else labels
    if targets is None:
        return Example(inputs=row)
    length = len(next(iter(row.values())) if "input_ids" not in row else row["input_ids"])
    if targets.shape != (2,) or not all(position in range(length) for position in targets.tolist()):
        raise HeadgaugeError(
            f"An answer is given as {targets.tolist()}, and start_positions and end_positions "
            f"must each hold one position below the example's {length} tokens."
        )
    return Example(inputs=row, targets=targets.long())


def _tagged(row: dict[str, Tensor], labels: Tensor | None, spec: InputSpec) -> Example:
    tokens = row["input_ids"] if "input_ids" in row else next(iter(row.values()))
    if labels is None and "input_ids" in row:
        return replace(from_ids(tokens, spec, seed=0, number=0), inputs=row)
    if labels is None:
        return Example(inputs=row, masks={MAIN: torch.ones(len(tokens), dtype=torch.bool)})
    if labels.shape != tokens.shape[:1]:
        raise HeadgaugeError(
            f"An example has {len(tokens)} tokens and labels of shape {list(labels.shape)}; give "
            f"one for each token, and {_IGNORED} for those that are not scored."
        )
    for tag in labels[labels >= 0].unique():
        _class_or_value(tag, spec)
    return Example(inputs=row, targets=labels.long().clamp_min(0), masks={MAIN: labels >= 0})


def _class_or_value(label: Tensor | None, spec: InputSpec) -> Tensor | None:
    if label is None or spec.task.targets is Targets.NONE:
        return None
    if spec.task.targets is Targets.UNKNOWN:  # Only the user's own metric knows what it means.
        return label
    if spec.task.targets is Targets.NUMBERS or (
        spec.task.targets,
        spec.n_classes,
        label.numel(),
    ) == (Targets.YES_OR_NO, 1, 1):
        return label.float().reshape(-1)
    if spec.task.targets is Targets.YES_OR_NO:
        if label.numel() != spec.n_classes or not ((label >= 0) & (label <= 1)).all():
            raise HeadgaugeError(
                f"The label {label.tolist()} is not {spec.n_classes} value(s) from 0 to 1."
            )
        return label.float().reshape(-1)
    if label.numel() != 1 or label.item() not in range(spec.n_classes or 0):
        raise HeadgaugeError(
            f"The label {label.tolist()} is not a class number below {spec.n_classes}."
        )
    return label.long().reshape(())
