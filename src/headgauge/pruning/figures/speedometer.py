"""Times cuts where the model will be served: in torch, or from its 8-bit file in onnxruntime."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import Float

from headgauge.models.attached.model import Attached
from headgauge.models.loading.onnx_files import OnnxFiles
from headgauge.models.loading.shipping import exported
from headgauge.pruning.draft import Draft
from headgauge.pruning.figures.stopwatch import Stopwatch
from headgauge.pruning.shipping.surgery import cutting, pruned_copy
from headgauge.pruning.units import Removal
from headgauge.results.pruning import ONNX, ONNX_INT8


@dataclass(frozen=True, eq=False)
class Speedometer:
    """Gives times as shares of the intact model's, which is never quantised."""

    model: Attached
    stopwatch: Stopwatch
    intact_files: OnnxFiles | None  # Where the pruned model will be exported too.

    @property
    def serves_int8(self) -> bool:
        return self.intact_files is not None and ONNX_INT8 in self.intact_files.paths

    def __str__(self) -> str:
        return f"{self.stopwatch}, from 8-bit files" if self.serves_int8 else str(self.stopwatch)

    @contextmanager
    def serving(self, pruned: Attached) -> Iterator[Attached]:
        """Yields a pruned model as it will be served."""
        if not self.serves_int8:
            yield pruned
            return
        with exported(pruned, int8=True) as files:
            yield files.opened(ONNX_INT8)

    def time_of(self, served: Attached) -> float:
        """Returns the time of a model that `serving` has given."""
        stopwatch, intact = self.stopwatch, self.model
        if self.intact_files and self.serves_int8:
            stopwatch, intact = replace(stopwatch, dtype=None), self.intact_files.opened(ONNX)
        return _shares(stopwatch.seconds_of(intact, served))[0]

    def time_without(self, removal: Removal, kinds: Collection[str]) -> float:
        """Returns the time of the model with `removal`, of these `kinds`, cut out and served."""
        pruned = pruned_copy(Draft(self.model, removal), kinds, stock=False)
        with self.serving(pruned) as served:
            return self.time_of(served)

    def times_in_torch(self, removals: Sequence[Removal]) -> list[float]:
        """Returns the time with each removal cut out for a moment, which needs no copy.

        These times flatter the model, since cutting leaves its weights in the processor's cache.
        """
        drafts = [Draft(self.model, gone) for gone in ({}, *removals)]
        return _shares(self.stopwatch.seconds([partial(cutting, draft) for draft in drafts]))


def _shares(seconds: Float[np.ndarray, "turn model"]) -> list[float]:
    """Returns the time of each model but the first, as a share of the first one's."""
    return np.median(seconds[:, 1:] / seconds[:, :1], axis=0).tolist()
