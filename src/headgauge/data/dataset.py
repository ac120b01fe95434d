"""A list of examples, checked once against the model and then cut into batches on demand."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from headgauge.batch import Batch, Example, InputSpec, collate
from headgauge.data.showing import show, spelled
from headgauge.errors import HeadgaugeError, check_choice, check_positive
from headgauge.files import PathLike
from headgauge.results.results import DataInfo
from headgauge.spelling import option

DEFAULT_BATCH_SIZE = 8
MAX_EXAMPLES = 200_000
ROLES = (
    *("text", "text_pair", "label"),
    *("prompt", "answer", "distractor", "counterfactual", "messages"),
)
_PIXELS_PER_POSITION = 16 * 16


def column_option(role: str) -> str:
    """How the present user names the column for `role`."""
    if role in ("text", "label"):
        return option(f"{role}_column")
    as_flag = option("columns").startswith("-")
    return option("columns", f"{role}=NAME" if as_flag else {role: "NAME"})


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    batches: int | None = None
    batch_size: int | None = None
    seq_len: int | None = None
    seed: int = 0
    columns: Mapping[str, str] | None = None
    text_column: str | None = None
    label_column: str | None = None
    labels: PathLike | Sequence[str] | None = None
    bos: bool = True
    space: bool = True
    text_windows: int | None = None  # Of running text, where `batches` is not given.
    text_length: int | None = None  # Of such a window, where `seq_len` is not given.
    sample_tokens: int | None = None  # Of the bundled sample, where more than usual is wanted.
    sample_length: int | None = None  # Of its windows, where `seq_len` is not given.
    pairs_apart: bool = False  # Whether an embedding model gets each text of a pair alone.

    def __post_init__(self) -> None:
        check_positive(batches=self.batches, batch_size=self.batch_size, seq_len=self.seq_len)
        if self.seed < 0:
            raise HeadgaugeError(f"{option('seed')} must be zero or more, not {self.seed}.")
        self._check_columns()

    def _check_columns(self) -> None:
        if not isinstance(self.columns or {}, Mapping):
            raise HeadgaugeError(f"{option('columns')} maps roles to the names of columns.")
        named = self.named
        for role, name in (self.columns or {}).items():
            check_choice("role of a column", role, ROLES)
            if named[role] != str(name or ""):
                raise HeadgaugeError(
                    f"Both {name!r} and {named[role]!r} are named as the column of {role}; "
                    "keep one."
                )
        chosen = {role: name for role, name in named.items() if name}
        ways = [("text", "text_pair"), ("prompt", "distractor", "counterfactual"), ("messages",)]
        rivals = [roles[0] for way in ways if (roles := [r for r in way if r in chosen])]
        if len(rivals) > 1:
            raise HeadgaugeError(
                f"A table is read by its {rivals[0]} or by its {rivals[1]}; name only one of them."
            )
        for role, name in chosen.items():
            if others := [other for other in chosen if other != role and chosen[other] == name]:
                raise HeadgaugeError(f"The column {name!r} cannot be both {role} and {others[0]}.")

    @property
    def named(self) -> dict[str, str]:
        """The column that the user chose for a role. An empty name leaves the role out."""
        short = {"text": self.text_column, "label": self.label_column}
        long = {role: str(name or "") for role, name in (self.columns or {}).items()}
        return long | {role: name for role, name in short.items() if name}

    @property
    def limit(self) -> int | None:
        """How many examples were asked for."""
        return self.batches and self.batches * (self.batch_size or DEFAULT_BATCH_SIZE)


@dataclass(frozen=True, kw_only=True, eq=False)
class Examples:
    """What a reader returns. Making a `Dataset` of it builds and checks every example."""

    get: Callable[[int], Example]
    size: int
    source: str
    notes: Sequence[str] = ()
    columns: Mapping[str, str] | None = None
    unused_columns: tuple[str, ...] | None = None
    answers: bool = False
    other_spacing: Sequence[Example] = ()

    @staticmethod
    def of(examples: Sequence[Example], source: str, *notes: str) -> "Examples":
        return Examples(get=examples.__getitem__, size=len(examples), source=source, notes=notes)

    def noting(self, *notes: str) -> "Examples":
        return replace(self, notes=(*self.notes, *notes))


@dataclass(kw_only=True, eq=False)
class Dataset:
    """`get(id)` may build its example anew each time, so that large inputs are never all held."""

    get: Callable[[int], Example]
    size: int
    spec: InputSpec
    source: str
    notes: list[str] = field(default_factory=list)
    max_rows: int | None = None  # In one batch.
    columns: Mapping[str, str] | None = None  # Of a table: the one that plays each role.
    unused_columns: tuple[str, ...] | None = None
    answers: bool = False  # Whether the scored tokens of an example form one answer.
    # The first examples of a prompt table, in order, with the opposite setting of `space`.
    other_spacing: "Callable[[], Dataset] | None" = None

    def __post_init__(self) -> None:
        if not self.size:
            raise HeadgaugeError(" ".join([f"{self.source} holds no usable example.", *self.notes]))
        digest = hashlib.sha256()
        self.shapes: list[tuple[torch.Size, ...]] = []
        self.lengths: list[int] = []
        self.n_scored: dict[str, int] = {}
        self.groups: list[Hashable] = []
        self.similarities: list[float | None] = []
        for example in map(self.get, range(self.size)):
            self._check(example)
            self.shapes.append(tuple(tensor.shape for tensor in example.inputs.values()))
            self.lengths.append(_positions(example))
            self.groups.append(example.group)
            self.similarities.append(example.similarity)
            for name, mask in example.masks.items():
                self.n_scored[name] = self.n_scored.get(name, 0) + int(mask.sum())
            named = {**example.inputs, **example.masks, "y": example.targets}
            extra = [example.distractors, *(example.counterfactual or {}).values()]
            for tensor in (*named.values(), *extra):
                if tensor is not None:
                    digest.update(f"{list(named)}{tensor.shape}".encode())
                    digest.update(tensor.double().numpy().tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    @staticmethod
    def of(examples: Sequence[Example], spec: InputSpec, source: str, *notes: str) -> "Dataset":
        return Dataset(
            get=examples.__getitem__, size=len(examples), spec=spec, source=source, notes=[*notes]
        )

    def _check(self, example: Example) -> None:
        tokens = [ids for key, ids in example.inputs.items() if key.endswith("input_ids")]
        for ids in tokens:
            if len(ids) > (self.spec.max_length or len(ids)):
                raise HeadgaugeError(
                    f"{self.source} has a sequence of {len(ids)} tokens, and the model takes at "
                    f"most {self.spec.max_length}."
                )
        if self.spec.task.predicts_tokens and example.targets is not None:
            tokens.append(example.targets)
        for ids in tokens if self.spec.vocab_size else []:
            if len(wrong := ids[(ids < 0) | (ids >= (self.spec.vocab_size or 0))]):
                raise HeadgaugeError(
                    f"{self.source} has the token id {int(wrong[0])}, outside the model's "
                    f"vocabulary of {self.spec.vocab_size}; was it made with another tokenizer?"
                )
        if not all(tensor.isfinite().all() for tensor in example.inputs.values()):
            raise HeadgaugeError(f"{self.source} holds NaN or infinity.")

    @property
    def info(self) -> DataInfo:
        first = self.get(0)
        tokens = f", {sum(self.lengths):,} tokens" if "input_ids" in first.inputs else ""
        description = f"{self.source}: {self.size:,} example{'s' * (self.size > 1)}{tokens}"
        return DataInfo(
            description=description,
            fingerprint=self.fingerprint,
            n_examples=self.size,
            first_example=show(first, self.spec),
            columns=None if self.columns is None else dict(self.columns),
            unused_columns=self.unused_columns,
        )

    def scoring(self, mask: str) -> list[int]:
        """The examples in which this mask scores anything."""
        return [i for i in range(self.size) if self.get(i).masks[mask].any()]

    def batch(self, ids: Sequence[int]) -> Batch:
        return collate([self.get(i) for i in ids], ids, pad_id=self.spec.pad_id)

    def plan(self, budget: int, ids: Iterable[int] | None = None) -> list[tuple[int, ...]]:
        """Batches of similar length and about `budget` positions, the longest first."""
        chosen = range(self.size) if ids is None else ids
        order = sorted(chosen, key=lambda i: (-self.lengths[i], self.shapes[i]))
        batches: list[list[int]] = []
        for i in order:
            if batches:
                first, n_rows = batches[-1][0], len(batches[-1]) + 1
                fits = n_rows * self.lengths[first] <= budget and n_rows <= (
                    self.max_rows or n_rows
                )
                if fits and (self.shapes[i] == self.shapes[first] or self._can_pad(i, first)):
                    batches[-1].append(i)
                    continue
            batches.append([i])
        return [tuple(batch) for batch in batches]

    def _can_pad(self, a: int, b: int) -> bool:
        pairs = zip(self.shapes[a], self.shapes[b], strict=True)
        return self.spec.takes_padding and all(x == y or _only_length(x, y) for x, y in pairs)

    def subset(self, ids: Sequence[int]) -> "Dataset":
        return replace(self, get=lambda i: self.get(ids[i]), size=len(ids), other_spacing=None)

    def with_donors(self, seed: int) -> "Dataset":
        """Every example gets a counterfactual: its own, or another example chosen by its id."""

        def get(i: int) -> Example:
            example = self.get(i)
            if example.counterfactual is not None:
                own, other = (x["input_ids"] for x in (example.inputs, example.counterfactual))
                if len(own) != len(other):
                    pieces = ["|".join(spelled(self.spec.tokenizer, ids)) for ids in (own, other)]
                    raise HeadgaugeError(
                        f"In {example.where or f'example {i + 1} of {self.source}'} the prompt has "
                        f"{len(own)} tokens and its counterfactual {len(other)}; patching needs "
                        f"them equally long. They are {pieces[0]!r} and {pieces[1]!r}."
                    )
                return example
            if self.size < 2:
                raise HeadgaugeError("Resampling needs counterfactuals, or at least two examples.")
            step = int(np.random.default_rng([seed, i, 1]).integers(1, self.size))
            return replace(example, counterfactual=self.get((i + step) % self.size).inputs)

        return replace(self, get=get)


def _only_length(a: torch.Size, b: torch.Size) -> bool:
    return len(a) <= 2 and a[1:] == b[1:]


def _positions(example: Example) -> int:
    """Roughly how many positions the model will process."""

    def count(key: str, tensor: Tensor) -> int:
        if key == "pixel_values":
            return tensor[0].numel() // _PIXELS_PER_POSITION + 1
        return tensor.shape[-1] if key.startswith("input_") else len(tensor)

    items = example.inputs.items()
    return sum(count(key, t) for key, t in items if t.ndim and key != "token_type_ids")


def evenly(size: int, count: int | None) -> list[int]:
    """`count` indices spread over `range(size)`, or all of them."""
    if count is None or count >= size:
        return list(range(size))
    return [i * size // count for i in range(count)]
