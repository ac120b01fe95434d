"""Makes the batches to train on: calibration examples, varied so that none comes twice.

The teacher can label any input, so a variation need not make sense. Without variation the student
would learn a small calibration set by heart, and forget the words that it lacks.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from headgauge.batch import Example
from headgauge.data.dataset import Dataset
from headgauge.engine.engine import Engine
from headgauge.engine.running.passes import Passes
from headgauge.pruning.calibrating.sampling import ordinary_tokens

_STEPS_DRAWN_TOGETHER = 16  # Their examples are sorted by length, which saves padding.
_SHARE_SPLICED = 0.5
# Each example has a random share of its tokens replaced. The limit of that share grows with the
# number of times that the example will be met, from the first of these to the second.
_LEAST_LIMIT, _MOST_LIMIT, _LIMIT_FOR_EACH_EPOCH = 0.1, 0.6, 0.04
_MOST_RARER, _LEAST_CHOICE = 3, 100
_SMALLEST_CROP = 0.5  # Of each side of a picture.
_MOST_MIXED_IN = 0.3  # Of another picture or recording.

Sources = Sequence[tuple[Dataset, int]]  # Examples, each as its data and its number there.


def positions_in_a_step(engine: Engine) -> int:
    return engine.budget // 2  # A backward pass needs more memory than a forward pass.


def lessons(engine: Engine, sources: Sources, n_steps: int, seed: int) -> Iterator[Passes]:
    """Yields, without end, the examples for one step of a training that has `n_steps`."""
    n_positions = positions_in_a_step(engine)
    n_epochs = n_steps * n_positions / sum(data.lengths[i] for data, i in sources)
    most_replaced = min(max(_LIMIT_FOR_EACH_EPOCH * n_epochs, _LEAST_LIMIT), _MOST_LIMIT)
    random = np.random.default_rng([seed, 4])
    vary = _Variation(ordinary_tokens(engine.model), most_replaced, random)
    in_turn = itertools.chain.from_iterable(
        random.permutation(len(sources)) for _ in itertools.count()
    )
    while True:
        examples: list[Example] = []
        n_drawn = 0
        while n_drawn < _STEPS_DRAWN_TOGETHER * n_positions:
            data, i = sources[next(in_turn)]
            other_data, j = sources[int(random.integers(len(sources)))]
            examples.append(vary(data.get(i), other_data.get(j)))
            n_drawn += data.lengths[i]
        varied = Dataset.of(examples, engine.data.spec, "varied examples")
        varied.max_rows = engine.data.max_rows
        plan = varied.plan(n_positions)
        for step in random.permutation(len(plan)):
            yield Passes(varied, engine.checked.batching.split(varied, [plan[step]]))


class _Variation:
    """Varies the inputs of an example, and keeps their shapes and so its masks."""

    def __init__(
        self, tokens: Int[np.ndarray, " token"], most_replaced: float, random: np.random.Generator
    ) -> None:
        self._most_replaced = most_replaced
        self._tokens = tokens
        self._is_ordinary = np.zeros(tokens.max(initial=0) + 2, dtype=bool)
        self._is_ordinary[tokens] = True
        self._random = random

    def __call__(self, example: Example, other: Example) -> Example:
        inputs = dict(example.inputs)
        for key, tensor in example.inputs.items():
            borrowed = other.inputs.get(key, tensor)
            if key.endswith("input_ids") and tensor.ndim == 1:
                inputs[key] = self._varied_text(tensor, borrowed)
            elif tensor.is_floating_point() and borrowed.shape == tensor.shape:
                mixed = tensor.lerp(borrowed, self._random.uniform(0, _MOST_MIXED_IN))
                is_picture = key == "pixel_values" and tensor.ndim == 3
                inputs[key] = self._cropped(mixed) if is_picture else mixed
        return Example(inputs=inputs, masks=example.masks)

    def _varied_text(
        self, ids: Int[Tensor, " seq"], other: Int[Tensor, " other_seq"]
    ) -> Int[Tensor, " seq"]:
        """Puts in a stretch of the other text, and random tokens. Special tokens stay."""
        random = self._random
        varied = ids.numpy().copy()
        places = self._ordinary_places(ids)
        stretch = other.numpy()[self._ordinary_places(other)]
        if len(places) and len(stretch) and random.random() < _SHARE_SPLICED:
            length = random.integers(min(len(places), len(stretch))) + 1
            here, there = (random.integers(len(part) - length + 1) for part in (places, stretch))
            varied[places[here : here + length]] = stretch[there : there + length]
        replaced = places[random.random(len(places)) < random.uniform(0, self._most_replaced)]
        varied[replaced] = self._somewhat_rarer(varied[replaced])
        return torch.from_numpy(varied)

    def _somewhat_rarer(self, ids: Int[np.ndarray, " token"]) -> Int[np.ndarray, " token"]:
        """Draws for each token one from a little later in the vocabulary.

        Vocabularies list common tokens first. So this meets words that the data could have had,
        where an even draw would mostly meet those that hardly any text has.
        """
        places = np.searchsorted(self._tokens, ids)
        ends = np.minimum(_MOST_RARER * places + _LEAST_CHOICE, len(self._tokens))
        starts = np.minimum(places, ends // _MOST_RARER)
        return self._tokens[self._random.integers(starts, ends)]

    def _ordinary_places(self, ids: Int[Tensor, " seq"]) -> Int[np.ndarray, " place"]:
        return np.flatnonzero(self._is_ordinary.take(ids.numpy(), mode="clip"))

    def _cropped(
        self, picture: Float[Tensor, "channel height width"]
    ) -> Float[Tensor, "channel height width"]:
        """Returns a part of the picture at its full size, mirrored half of the time."""
        part = picture
        for axis in (1, 2):
            size = max(round(picture.shape[axis] * self._random.uniform(_SMALLEST_CROP, 1)), 1)
            part = part.narrow(
                axis, int(self._random.integers(picture.shape[axis] - size + 1)), size
            )
        if self._random.random() < 0.5:
            part = part.flip(2)
        return functional.interpolate(part[None], picture.shape[1:], mode="bilinear")[0]
