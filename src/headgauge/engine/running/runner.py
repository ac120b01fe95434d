"""The three ways to run a batch with edits: plain, resumed, or by the model's own code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.batch import Batch, Inputs
from headgauge.engine.running.kernels import FastLinears
from headgauge.engine.running.row_skipping import RowPlan, RowPlans, RowSkipper
from headgauge.engine.running.tape import Tape
from headgauge.engine.scoring.metrics import Metric, Scorer
from headgauge.engine.scoring.outputs import HiddenOutput, Output, VocabularyChunks
from headgauge.engine.variants.edits import Edit, applied
from headgauge.errors import CheckFailed, Unsupported
from headgauge.heads import Head
from headgauge.models.attached.model import Attached
from headgauge.models.attached.unembedding import find_unembedding
from headgauge.models.hooking.patching import StopForward
from headgauge.models.hooking.tap import Activations
from headgauge.tasks import Targets

Forward = Callable[[Inputs], Output]


class Pass:
    """One batch, run intact, and ready to be run with one set of edits after another."""

    def __init__(self, scorer: Scorer, run: Callable[[Sequence[Edit]], Output]) -> None:
        self.scorer, self._run, self.intact = scorer, run, run(())

    def output(self, edits: Sequence[Edit]) -> Output:
        return self._run(edits) if edits else self.intact

    def sums(self, edits: Sequence[Edit] = ()) -> Float[Tensor, "metric mask example"]:
        return self.scorer.sums(self.output(edits), self.intact)


class PlainRunner:
    """Hooks and a whole forward pass for each set of edits: the reference for every shortcut."""

    name = "plain forward passes"

    def __init__(self, model: Attached, metrics: Sequence[Metric]) -> None:
        self.model, self.metrics = model, metrics

    @contextmanager
    def start(self, batch: Batch, *, on_trial: bool = False) -> Iterator[Pass]:
        """`on_trial`, shortcuts are taken also where they would save too little."""
        scorer, inputs = self._prepare(batch)

        def run(edits: Sequence[Edit]) -> Output:
            return self._output(scorer, lambda: self._whole(inputs, edits))

        yield Pass(scorer, run)

    @contextmanager
    def unresumed(self, scorer: Scorer, *, skip_rows: bool = False) -> Iterator[Forward]:
        """Yields a whole forward pass, which hooks and a backward pass can follow.

        With `skip_rows`, positions that cannot reach a score may hold anything.
        """
        yield lambda inputs: self._output(scorer, lambda: self.model.run(inputs))

    def _prepare(self, batch: Batch) -> tuple[Scorer, Inputs]:
        device = self.model.device
        inputs = {key: tensor.to(device) for key, tensor in batch.inputs.items()}
        return Scorer(batch, self.metrics, device), inputs

    def _output(self, scorer: Scorer, run: Callable[[], Tensor]) -> Output:
        if self.model.spec.task.targets is not Targets.UNKNOWN:
            return Output(scorer.select(whole := run()), whole)
        # The run flattens all that the model returns, and a user's metric needs it as it was.
        returned: list[Any] = []
        with self.model.module.register_forward_hook(lambda _, __, out: returned.append(out)):
            flat = run()
        only_logits = isinstance(returned[-1], Mapping) and [*returned[-1]] == ["logits"]
        return Output(scorer.select(flat), returned[-1]["logits"] if only_logits else returned[-1])

    def _whole(self, inputs: Inputs, edits: Sequence[Edit]) -> Tensor:
        with self._editing(inputs, edits):
            return self.model.run(inputs)

    @contextmanager
    def _editing(self, inputs: Inputs, edits: Sequence[Edit]) -> Iterator[None]:
        with applied(self.model, edits, len(next(iter(inputs.values())))) as unmet:
            yield
        if unmet:
            layer, kind = unmet[0].point
            name = (self.model.mlps[layer] if "mlp" in kind else self.model.sites[layer]).name
            raise CheckFailed(f"The hook on {name} never fired, so nothing was changed there.")


class SwitchRunner(PlainRunner):
    """For a model that zeroes its own heads, and takes no other edit."""

    name = "the script's own function"

    def _whole(self, inputs: Inputs, edits: Sequence[Edit]) -> Tensor:
        assert self.model.switch is not None
        for edit in edits:
            zero = isinstance(edit.source, float) and not edit.source
            if not zero or edit.point.kind != "z" or edit.positions is not None:
                raise Unsupported(self.model.lacks["tap"])
        heads = [Head(edit.point.layer, unit) for edit in edits for unit in edit.units]
        return self.model.switch(inputs, heads)


@dataclass(frozen=True)
class Shortcuts:
    """Beyond resuming. Each rests on an assumption about the model, so each can be left off."""

    kernel: str | None = None  # Replace linear layers, and fuse their activations.
    skip_rows: bool = False  # Linear layers treat positions alike and apart.
    first_position_only: bool = False  # A pooled output reads the first position alone.


class ResumeRunner(PlainRunner):
    """Runs only what comes after the earliest point that is edited."""

    def __init__(self, model: Attached, metrics: Sequence[Metric], shortcuts: Shortcuts) -> None:
        super().__init__(model, metrics)
        self.shortcuts, kernel = shortcuts, shortcuts.kernel
        self.name = f"resumed at the ablated layer, {kernel or 'unchanged'} linear layers"
        whole = any(metric.needs_whole_output for metric in metrics)
        unembedding = None if whole else find_unembedding(model)
        self.chunks = unembedding and VocabularyChunks(unembedding, kernel or "default")
        self.rows, self.skip_rows = RowSkipper(), shortcuts.skip_rows and not whole
        last = unembedding and unembedding.module
        self.linears = FastLinears(model, kernel, self.rows, last) if kernel else None

    @contextmanager
    def start(self, batch: Batch, *, on_trial: bool = False) -> Iterator[Pass]:
        scorer, inputs = self._prepare(batch)
        first_only = self.shortcuts.first_position_only
        plans = RowPlans(self.model, batch, first_position_only=first_only, always=on_trial)

        def forward(edits: Sequence[Edit] = ()) -> Output:
            skips = self.skip_rows and all(edit.is_pointwise for edit in edits)
            with self._skipping(plans, plans.under(edits)) if skips else nullcontext():
                return self._forward(scorer, inputs)

        def run(edits: Sequence[Edit]) -> Output:
            # The tape holds nothing of worth at skipped rows, which other edits might read.
            resumes = edits and (not self.skip_rows or all(e.is_pointwise for e in edits))
            if resumes:
                tape.wind_to(min((edit.point for edit in edits), key=self.model.moment))
            with self._editing(inputs, edits), tape.playing() if resumes else nullcontext():
                return forward(edits)

        tape = Tape(self.model, forward)
        with self.linears.installed() if self.linears else nullcontext():
            yield Pass(scorer, run)

    @contextmanager
    def unresumed(self, scorer: Scorer, *, skip_rows: bool = False) -> Iterator[Forward]:
        first_only = self.shortcuts.first_position_only
        plans = RowPlans(self.model, scorer.batch, first_position_only=first_only, always=False)

        def forward(inputs: Inputs) -> Output:
            # No row is shared, or its gradient would be that of several examples.
            skips = skip_rows and self.skip_rows
            with self._skipping(plans, plans.apart) if skips else nullcontext():
                return self._forward(scorer, inputs)

        with self.linears.installed() if self.linears else nullcontext():
            yield forward

    def _forward(self, scorer: Scorer, inputs: Inputs) -> Output:
        hidden: list[Tensor] = []
        with self._stopping(hidden):
            return self._output(scorer, lambda: self.model.run(inputs))
        assert self.chunks
        return HiddenOutput(scorer.select(hidden[0]), self.chunks)

    @contextmanager
    def _skipping(self, plans: RowPlans, early: RowPlan | None) -> Iterator[None]:
        """Context for one forward pass, which follows the plan `early` up to the last attention."""
        with ExitStack() as stack:

            def follow(plan: RowPlan | None) -> None:
                if plan:
                    stack.enter_context(self.rows.following(plan))

            def narrow(z: Activations) -> None:
                follow(plans.late(z))

            follow(early)
            last = next(site for site in reversed(self.model.sites) if site.heads)
            if not last.seq_first:
                stack.enter_context(last.tap().showing(narrow, len(plans.batch)))
            yield

    @contextmanager
    def _stopping(self, hidden: list[Tensor]) -> Iterator[None]:
        """Context for one forward pass, which ends at the unembedding if that is run apart."""

        def stop(_module: torch.nn.Module, args: tuple[Tensor, ...]) -> None:
            hidden.append(args[0])
            raise StopForward

        if not self.chunks:
            yield
            return
        with self.chunks.unembedding.module.register_forward_pre_hook(stop):
            try:
                yield
            except StopForward:
                if not hidden:  # The tape stopped it, and is still waiting.
                    raise
