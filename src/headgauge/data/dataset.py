"""Defines the `Dataset` of checked examples that every reader gives."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from headgauge.batch import MAIN, Batch, Example, Inputs, InputSpec, collate
from headgauge.data.sampling import Keys, set_apart
from headgauge.data.showing import show, spelled
from headgauge.errors import HeadgaugeError
from headgauge.results.results import DataInfo

_PIXELS_PER_POSITION = 16 * 16


@dataclass(frozen=True, kw_only=True, eq=False)
class Examples:
    """Holds what was read, unchecked. Its fields become those of a `Dataset`."""

    get: Callable[[int], Example]
    size: int
    source: str
    notes: Sequence[str] = ()
    columns: Mapping[str, str] | None = None
    unused_columns: tuple[str, ...] | None = None
    answers: bool = False
    are_plain_prompts: bool = False
    other_spacing: Sequence[Example] = ()

    @staticmethod
    def of(examples: Sequence[Example], source: str, *notes: str) -> "Examples":
        return Examples(get=examples.__getitem__, size=len(examples), source=source, notes=notes)

    def noting(self, *notes: str) -> "Examples":
        """Returns a copy with these notes added."""
        return replace(self, notes=(*self.notes, *notes))


@dataclass(kw_only=True, eq=False)
class Dataset:
    """Holds examples that are checked against the model, and cuts them into batches on demand.

    `get(id)` may build its example anew each time, so that large inputs are never all held.
    """

    get: Callable[[int], Example]
    size: int
    spec: InputSpec
    source: str
    notes: list[str] = field(default_factory=list)
    max_rows: int | None = None  # In one batch.
    columns: Mapping[str, str] | None = None  # Of a table: the one that plays each role.
    unused_columns: tuple[str, ...] | None = None
    answers: bool = False  # Whether the scored tokens of an example form one answer.
    are_plain_prompts: bool = False  # Whether the prompts are texts, and not chats.
    # The first examples of a prompt table, in order, with the opposite setting of `space`.
    other_spacing: "Callable[[], Dataset] | None" = None
    former_ids: Sequence[int] = ()  # Of a subset: those of its examples in the data that was read.

    def __post_init__(self) -> None:
        if not self.size:
            raise HeadgaugeError(" ".join([f"{self.source} holds no usable example.", *self.notes]))
        digest = hashlib.sha256()
        self.shapes: list[tuple[torch.Size, ...]] = []
        self.lengths: list[int] = []
        self.n_scored: dict[str, int] = {}
        self.groups: list[Hashable] = []
        self.similarities: list[float | None] = []
        self.identities: list[bytes] = []  # Equal for examples that are copies of each other.
        # Equal for a prompt with its counterfactual, whichever of the two a row calls the prompt.
        self._contrasts: list[frozenset[bytes] | None] = []
        for i in range(self.size):
            example = self.get(i)
            self._check(example)
            self.shapes.append(tuple(tensor.shape for tensor in example.inputs.values()))
            self.lengths.append(_count_positions(example))
            self.groups.append(example.group)
            self.similarities.append(example.similarity)
            self.identities.append(_identity(example, self.spec))
            self._contrasts.append(_contrast(example, self.spec))
            for name, mask in example.masks.items():
                self.n_scored[name] = self.n_scored.get(name, 0) + int(mask.sum())
            digest.update(_content(example))
        self.fingerprint = digest.hexdigest()[:16]

    @staticmethod
    def of(examples: Sequence[Example], spec: InputSpec, source: str, *notes: str) -> "Dataset":
        return Dataset(
            get=examples.__getitem__, size=len(examples), spec=spec, source=source, notes=[*notes]
        )

    def _check(self, example: Example) -> None:
        max_length = self.spec.max_length
        sequences = {key: ids for key, ids in example.inputs.items() if key.endswith("input_ids")}
        for key, ids in sequences.items():
            if max_length and len(ids) > max_length:
                raise HeadgaugeError(
                    f"{self.source} has a sequence of {len(ids)} tokens, and the model takes at "
                    f"most {max_length}."
                )
            size = self.spec.n_embeddings if key == "input_ids" else None
            self._check_vocabulary(ids, size or self.spec.vocab_size)
        rivals = example.distractors, example.other_answers, example.other_distractors
        for tokens in (example.targets, *rivals):
            if self.spec.task.predicts_tokens and tokens is not None:
                self._check_vocabulary(tokens, self.spec.vocab_size)
        if not all(tensor.isfinite().all() for tensor in example.inputs.values()):
            raise HeadgaugeError(f"{self.source} holds NaN or infinity.")

    def _check_vocabulary(self, ids: Tensor, vocab_size: int | None) -> None:
        if not vocab_size:
            return
        outside = ids[(ids < 0) | (ids >= vocab_size)]
        if len(outside):
            raise HeadgaugeError(
                f"{self.source} has the token id {int(outside[0])}, outside the model's "
                f"vocabulary of {vocab_size}; was it made with another tokenizer?"
            )

    @property
    def info(self) -> DataInfo:
        """Returns what the results record about this data."""
        first = self.get(0)
        examples = "examples" if self.size > 1 else "example"
        description = f"{self.source}: {self.size:,} {examples}"
        if "input_ids" in first.inputs:
            description += f", {sum(self.lengths):,} tokens"
        return DataInfo(
            description=description,
            fingerprint=self.fingerprint,
            n_examples=self.size,
            first_example=show(first, self.spec),
            columns=None if self.columns is None else dict(self.columns),
            unused_columns=self.unused_columns,
        )

    def ids_scored_by(self, mask: str) -> list[int]:
        """Returns the ids of the examples in which this mask scores anything."""
        return [i for i in range(self.size) if self.get(i).masks[mask].any()]

    def batch(self, ids: Sequence[int]) -> Batch:
        return collate([self.get(i) for i in ids], ids, pad_id=self.spec.pad_id)

    def plan(self, budget: int, ids: Iterable[int] | None = None) -> list[tuple[int, ...]]:
        """Groups ids into batches of similar length and about `budget` positions, longest first."""
        ids = range(self.size) if ids is None else ids
        batches: list[list[int]] = []
        for i in sorted(ids, key=lambda i: (-self.lengths[i], self.shapes[i])):
            if batches and self._can_join(i, batches[-1], budget):
                batches[-1].append(i)
            else:
                batches.append([i])
        return [tuple(batch) for batch in batches]

    def _can_join(self, i: int, batch: Sequence[int], budget: int) -> bool:
        """Tells whether example `i` fits into a batch whose first example is the longest."""
        longest = batch[0]
        n_rows = len(batch) + 1
        if n_rows * self.lengths[longest] > budget or (self.max_rows and n_rows > self.max_rows):
            return False
        if self.shapes[i] == self.shapes[longest]:
            return True
        shape_pairs = zip(self.shapes[i], self.shapes[longest], strict=True)
        return self.spec.takes_padding and all(_can_pad(a, b) for a, b in shape_pairs)

    def subset(self, ids: Sequence[int]) -> "Dataset":
        """Returns these examples as a data set of their own, numbered from zero."""
        return replace(
            self,
            get=lambda i: self.get(ids[i]),
            size=len(ids),
            other_spacing=None,
            former_ids=[self.former_ids[i] for i in ids] if self.former_ids else ids,
        )

    def split(self, count: int, seed: int) -> tuple[list[int], list[int]]:
        """Returns the ids of the examples that are left, and of about `count` that are set apart.

        Copies, a pair, a query's candidates and two rows that swap prompt and counterfactual stay
        on one side. Where those ties join most of the data, only one kind of tie is kept. If most
        examples are copies of one, there may be none to set apart.
        """
        choices_of_ties: list[list[Keys]] = [[self.identities, self.groups, self._contrasts]]
        choices_of_ties += [[keys] for keys in (self.groups, self._contrasts) if None not in keys]
        choices_of_ties += [[self.identities]]
        for ties in choices_of_ties:
            apart = set_apart(ties, count, seed)
            if 2 * len(apart) >= count:
                break
        return sorted(set(range(self.size)) - set(apart)), apart

    def ids_not_in(self, other: "Dataset") -> list[int]:
        """Returns the ids of the examples of which `other` has no copy."""
        taken = set(other.identities)
        return [i for i, identity in enumerate(self.identities) if identity not in taken]

    def with_donors(self, seed: int) -> "Dataset":
        """Gives each example without a counterfactual another example, chosen by its id, as one."""

        def get(i: int) -> Example:
            example = self.get(i)
            if example.counterfactual is not None:
                where = example.where or f"example {i + 1} of {self.source}"
                self._check_equally_long(example.inputs, example.counterfactual, where)
                return example
            if self.size < 2:
                raise HeadgaugeError("Resampling needs counterfactuals, or at least two examples.")
            step = int(np.random.default_rng([seed, i, 1]).integers(1, self.size))
            return replace(example, counterfactual=self.get((i + step) % self.size).inputs)

        return replace(self, get=get)

    def _check_equally_long(self, prompt: Inputs, counterfactual: Inputs, where: str) -> None:
        if len(prompt["input_ids"]) == len(counterfactual["input_ids"]):
            return
        tokens = spelled(self.spec.tokenizer, prompt["input_ids"])
        other_tokens = spelled(self.spec.tokenizer, counterfactual["input_ids"])
        raise HeadgaugeError(
            f"In {where} the prompt has {len(tokens)} tokens and its counterfactual "
            f"{len(other_tokens)}; patching needs them equally long. They are "
            f"{'|'.join(tokens)!r} and {'|'.join(other_tokens)!r}."
        )


def _content(example: Example) -> bytes:
    """Returns the bytes by which an example enters the fingerprint, which stored runs hold."""
    named = {**example.inputs, **example.masks, "y": example.targets}
    counterfactual = example.counterfactual or {}
    parts = []
    rivals = example.distractors, example.other_answers, example.other_distractors
    for tensor in (*named.values(), *rivals, *counterfactual.values()):
        if tensor is not None:
            parts.append(f"{list(named)}{tensor.shape}".encode())
            parts.append(tensor.double().numpy().tobytes())
    return b"".join(parts)


def _identity(example: Example, spec: InputSpec) -> bytes:
    """Returns a digest of what the model reads, before any of its tokens are hidden."""
    if spec.task.hides_tokens and example.targets is not None:
        is_scored = torch.stack(list(example.masks.values())).any(0)
        return _digest([example.targets.where(is_scored, example.inputs["input_ids"])])
    return _digest(example.inputs.values())


def _contrast(example: Example, spec: InputSpec) -> frozenset[bytes] | None:
    """Returns digests of the prompt and of its counterfactual, in no order."""
    if example.counterfactual is None or "input_ids" not in example.inputs:
        return None
    sides = example.inputs["input_ids"], example.counterfactual["input_ids"]
    # A causal model reads all but the last of the scored tokens, after either text.
    has_answer = spec.task.causal and MAIN in example.masks
    n_answer_tokens = int(example.masks[MAIN].sum()) - 1 if has_answer else 0
    return frozenset(_digest([ids[: len(ids) - n_answer_tokens]]) for ids in sides)


def _digest(tensors: Iterable[Tensor]) -> bytes:
    return hashlib.sha256(b"".join(t.double().numpy().tobytes() for t in tensors)).digest()


def _can_pad(a: torch.Size, b: torch.Size) -> bool:
    """Tells whether two shapes are equal, or those of sequences that differ only in length."""
    return a == b or (len(a) <= 2 and a[1:] == b[1:])


def _count_positions(example: Example) -> int:
    """Returns roughly how many positions the model will process."""
    count = 0
    for key, tensor in example.inputs.items():
        if tensor.ndim == 0 or key == "token_type_ids":
            continue
        if key == "pixel_values":
            count += tensor[0].numel() // _PIXELS_PER_POSITION + 1
        elif key.startswith("input_"):  # A spectrogram has its time last.
            count += tensor.shape[-1]
        else:
            count += len(tensor)
    return count
