"""Lists the ways in which a runner may save work. Each rests on an assumption about the model."""

from dataclasses import dataclass

from headgauge.engine.running.kernels import FastLinears
from headgauge.engine.running.row_skipping import RowSkipper
from headgauge.engine.scoring.outputs import VocabularyChunks
from headgauge.models.attached.model import Attached
from headgauge.models.attached.unembedding import find_unembedding


@dataclass(frozen=True, kw_only=True)
class Shortcuts:
    """Says which shortcuts are taken. With none, every variant gets a plain forward pass."""

    # Start at the first point that a variant changes, and unembed only the scored positions.
    resume: bool = False
    kernel: str | None = None  # Replace linear layers, and fuse their activations.
    skip_rows: bool = False  # Linear layers leave out positions that cannot reach a score.
    first_position_only: bool = False  # A pooled output reads the first position alone.


NO_SHORTCUTS = Shortcuts()


class StandIns:
    """Holds the faster stand-ins for a model's layers that some shortcuts need."""

    def __init__(self, model: Attached, shortcuts: Shortcuts, *, whole_output: bool) -> None:
        """Builds them. With `whole_output`, a metric reads every position of the output."""
        unembedding = find_unembedding(model) if shortcuts.resume and not whole_output else None
        self.vocabulary = unembedding and VocabularyChunks(
            unembedding, shortcuts.kernel or "default"
        )
        self.skipper = RowSkipper()
        self.skips_rows = shortcuts.skip_rows and not whole_output
        self.linears = None
        if shortcuts.kernel:
            left_out = unembedding.module if unembedding else None
            self.linears = FastLinears(model, shortcuts.kernel, self.skipper, left_out)
