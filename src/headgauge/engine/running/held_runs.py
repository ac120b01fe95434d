"""Keeps runs between passes over the data, for work that goes through a model layer by layer."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from headgauge.batch import Batch
from headgauge.engine.running.memory import spare_bytes
from headgauge.engine.running.run import Run
from headgauge.engine.running.runner import Runner
from headgauge.engine.running.tape import Tape
from headgauge.engine.scoring.metrics import Metric
from headgauge.engine.variants.variant import INTACT
from headgauge.models.attached.points import Point
from headgauge.tolerances import pass_tolerance, relative_error


class HeldRuns:
    """Hands out the same run for the same batch, so that it resumes where it last stopped.

    When the tapes outgrow their room they are thinned to one state of the residual stream, if the
    model allows that. Runs that still do not fit are not kept. Neither changes any result.
    """

    def __init__(self, runner: Runner, metrics: Sequence[Metric] | None = None) -> None:
        self._runner = runner
        self._metrics = metrics
        self._runs: dict[Hashable, Run] = {}
        self._sizes: dict[Hashable, int] = {}
        self._thinning = False
        self._room = spare_bytes(runner.model)

    @contextmanager
    def on(self, batch: Batch, purpose: str = "") -> Iterator[Run]:
        """Yields the run of `batch`. Each `purpose` has a run, and so a tape, of its own."""
        key = purpose, batch.ids
        run = self._runs.pop(key, None) or self._runner.on(batch, self._metrics)
        self._sizes.pop(key, None)
        yield run
        self._hold(key, run)
        if self._is_full() and not self._thinning and self.may_thin:
            self._thinning = True
            for held_key, held_run in self._runs.items():
                self._hold(held_key, held_run)
        if self._is_full():
            del self._runs[key], self._sizes[key]

    def _hold(self, key: Hashable, run: Run) -> None:
        if self._thinning:
            for tape in run.tapes.values():
                tape.keep_only_the_last_block()
        self._runs[key] = run
        self._sizes[key] = sum(tape.n_bytes for tape in run.tapes.values())

    def _is_full(self) -> bool:
        return sum(self._sizes.values()) > self._room

    @cached_property
    def may_thin(self) -> bool:
        """Says whether the model gives the same output from a thinned tape, in each stack."""
        model = self._runner.model
        last_layers = {
            site.architecture.stack: i for i, site in enumerate(model.sites) if site.heads
        }
        expected = model.run_example()
        for layer in last_layers.values():
            tape = Tape(model)
            tape.wind_to(Point(layer), INTACT, model.run_example)
            tape.keep_only_the_last_block()
            with tape.playing():
                error = relative_error(model.run_example(), expected)
            if not error <= pass_tolerance(model.dtype):
                return False
        return True
