"""Names what differs between a module in memory, a model script and a checkpoint on disk."""

import enum
from collections.abc import Sequence
from typing import Literal, Protocol

from torch import Tensor

from headgauge.batch import Inputs, InputSpec
from headgauge.data.dataset import Dataset
from headgauge.data.options import DataOptions
from headgauge.heads import Head
from headgauge.models.attached.mlp import Mlp
from headgauge.models.attached.site import Site
from headgauge.models.hooking.projection import Affine, Projection

# What a model may lack: weights that can be read, a gauge that can be undone, activations that can
# be tapped, attention patterns that can be read, and heads that can be cut out.
Capability = Literal["weights", "gauge", "tap", "patterns", "cut"]


class Origin(enum.Enum):
    """Says where a layout came from."""

    TABLE = "table entry"
    DECLARED = "declared"
    DISCOVERED = "discovered"


class WeightStore(Protocol):
    """Reads the values of a module's parameters, which may be on disk and not in the module."""

    def rows(self, parameter: Tensor, rows: slice = ...) -> Tensor:
        """Returns some rows of one parameter, and by default all."""

    def read(self, projection: Projection) -> Affine:
        """Returns the weight and the bias of one projection."""


class InMemory:
    """Reads the values of parameters from the module itself."""

    def rows(self, parameter: Tensor, rows: slice = slice(None)) -> Tensor:
        return parameter.detach()[rows]

    def read(self, projection: Projection) -> Affine:
        return projection.read()


class Finder(Protocol):
    """Finds and proves the parts of a model that can be run, as the model is at present."""

    def sites(self) -> list[Site]:
        """Returns the attention sites, in order of execution."""

    def mlps(self, sites: Sequence[Site]) -> list[Mlp]:
        """Returns the MLPs in the stacks of `sites`, in order of execution."""


class HeadSwitch(Protocol):
    """Runs a model with some heads zeroed, by the model's own means, where it may not be tapped."""

    def __call__(self, inputs: Inputs, heads: Sequence[Head] = ...) -> Tensor: ...


class OwnData(Protocol):
    """Gives the data that comes with a model, in place of the bundled sample and probes."""

    def markers(self) -> dict[str, int]: ...

    def plain_data(self, spec: InputSpec, options: DataOptions) -> Dataset: ...

    def probe_data(self, spec: InputSpec, batches: int | None) -> Dataset: ...
