"""Describes one MLP, as neurons with the projections that write and read them."""

from dataclasses import dataclass

from torch import nn

from headgauge.models.attached.site import Rows, Site
from headgauge.models.hooking.projection import Projection
from headgauge.models.hooking.tap import Tap


@dataclass(frozen=True, kw_only=True, eq=False)
class Mlp:
    """Describes a block's MLP, whose neurons were proved on the model's forward pass."""

    name: str
    block: nn.Module
    writers: tuple[Rows, ...]  # The up projection, and the gate's if there is one.
    reader: Projection  # The down projection.
    after: int  # The last attention site that runs before it, or -1.
    site: Site  # A site of the same stack, whose positions the MLP shares.
    stream: nn.Module  # Its input is the residual stream, to which the MLP's output is added.

    def tap(self, kind: str = "mlp") -> Tap:
        """Returns the tap at one of the MLP's points: "mlp_in", "mlp" or "mlp_out"."""
        return Tap(
            module=self.stream if kind == "mlp_in" else self.reader.module,
            at_input=kind != "mlp_out",
            n_units=self.reader.n_in if kind == "mlp" else 1,
            block=self.block,
            seq_first=self.site.seq_first,
        )

    def is_current(self) -> bool:
        """Returns False once neurons were cut out, or the down projection was replaced."""
        return Projection.of(self.reader.module) == self.reader
