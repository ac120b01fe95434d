"""Running batches layer after layer, without starting from the input each time."""

import torch
from torch import Tensor

from headgauge.batch import Batch
from headgauge.engine.running.tape import Tape
from headgauge.models.attached.model import Attached, Point
from headgauge.models.hooking.patching import map_tensors, tensors_in
from headgauge.pruning.units import Units
from headgauge.tolerances import pass_tolerance, relative_error

_KEPT_BYTES = 1 << 30  # Batches beyond this are run again, so memory does not grow with the data.


class Tapes:
    """A tape for each key, for as long as they fit. Layers must be visited in order.

    Where whole tapes do not fit, they keep one state of the residual stream, if that is enough.
    """

    def __init__(self, model: Attached) -> None:
        self.model, self.blocks = model, {site.block for site in model.sites}
        self.tapes: dict[object, Tape] = {}
        self.sizes: dict[object, int] = {}
        self.may_lighten, self.lightening = self._only_the_last_block_is_read(), False

    def wound(self, key: object, batch: Batch, point: Point) -> Tape:
        model = self.model
        tape = self.tapes.pop(key, None)
        tape = tape or Tape(model, lambda: model.run(batch.inputs))
        tape.wind_to(point)
        self._keep(key, tape)
        if sum(self.sizes.values()) > _KEPT_BYTES and self.may_lighten and not self.lightening:
            self.lightening = True
            for kept in self.tapes.items():
                self._keep(*kept)
        if sum(self.sizes.values()) > _KEPT_BYTES:
            del self.tapes[key], self.sizes[key]
        return tape

    def _keep(self, key: object, tape: Tape) -> None:
        if self.lightening:
            self._lighten(tape)
        held = tensors_in([output for _, output in tape.finished])
        self.tapes[key] = tape
        self.sizes[key] = sum(tensor.untyped_storage().nbytes() for tensor in held)

    def _lighten(self, tape: Tape) -> None:
        """Keep the last finished block's output. Earlier states of the stream keep their shape."""
        ends = [i for i, (module, _) in enumerate(tape.finished) if module in self.blocks]
        if not ends:
            tape.finished = []
            return
        *earlier, last = tape.finished[: ends[-1] + 1]
        stream = tensors_in(last[1])[0]

        def hollow(tensor: Tensor) -> Tensor:
            is_stream = tensor.shape == stream.shape and tensor.dtype == stream.dtype
            return tensor.new_full((), torch.nan).expand_as(tensor) if is_stream else tensor

        tape.finished = [*((module, map_tensors(hollow, out)) for module, out in earlier), last]

    def _only_the_last_block_is_read(self) -> bool:
        """Tried at the last layer of each stack. Any use of an earlier state gives NaN."""
        model = self.model
        ends = {site.architecture.stack: i for i, site in enumerate(model.sites) if site.heads}
        with model.evaluating():
            expected = model.run_example()
            for layer in ends.values():
                tape = Tape(model, model.run_example)
                tape.wind_to(Point(layer))
                self._lighten(tape)
                with tape.playing():
                    if not relative_error(model.run_example(), expected) <= pass_tolerance(
                        model.dtype
                    ):
                        return False
        return True

    def look(self, key: object, batch: Batch, point: Point) -> tuple[Tensor, Tensor | None]:
        """The units at a point as (batch, seq, coordinate), and the residual stream there."""
        units, seen = Units.at(self.model, point), {}

        def keep_stream(_module: object, args: tuple[object, ...]) -> None:
            if args and isinstance(args[0], Tensor):
                turned = units.site.seq_first and args[0].ndim == 3
                seen["x"] = (args[0].transpose(0, 1) if turned else args[0]).clone()

        showing = self.model.tap(point).showing(lambda z: seen.update(z=z), len(batch))
        with units.stream.register_forward_pre_hook(keep_stream), showing:
            self.wound(key, batch, point)
        return seen["z"].flatten(2), seen.get("x")
