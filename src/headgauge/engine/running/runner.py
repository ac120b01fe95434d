"""Every analysis scores, observes and differentiates a model through the runner."""

from collections.abc import Sequence

import torch

from headgauge.batch import MAIN, Batch, Inputs
from headgauge.engine.running.run import Run
from headgauge.engine.running.shortcuts import NO_SHORTCUTS, Shortcuts, StandIns
from headgauge.engine.scoring.scorer import Metric, Scorer
from headgauge.models.attached.model import Attached


class Runner:
    """Starts a `Run` for each batch. The model must be in `evaluating` mode while it is used.

    Without shortcuts it makes plain forward passes with hooks, which are the reference for all
    others. `check.checked_runner` finds the fastest shortcuts that agree with them.
    """

    def __init__(
        self, model: Attached, metrics: Sequence[Metric] = (), shortcuts: Shortcuts = NO_SHORTCUTS
    ) -> None:
        self.model = model
        self.metrics = metrics
        self.shortcuts = shortcuts
        whole_output = any(metric.needs_whole_output for metric in metrics)
        self._stand_ins = StandIns(model, shortcuts, whole_output=whole_output)

    @property
    def name(self) -> str:
        """Says how it runs the model, in the words that results store."""
        if self.model.switch:
            return "the script's own function"
        if not self.shortcuts.resume:
            return "plain forward passes"
        return f"resumed at the ablated layer, {self.shortcuts.kernel or 'unchanged'} linear layers"

    def on(
        self, batch: Batch, metrics: Sequence[Metric] | None = None, *, on_trial: bool = False
    ) -> Run:
        """Returns a run of `batch`, which is scored by the runner's metrics or by built-in others.

        A run `on_trial` takes its shortcuts even where they would save too little.
        """
        with torch.inference_mode(False):  # Otherwise a backward pass could not use its tensors.
            scorer = Scorer(batch, metrics or self.metrics, self.model.device)
        return Run(self.model, scorer, self.shortcuts, self._stand_ins, on_trial=on_trial)

    def on_inputs(self, inputs: Inputs) -> Run:
        """Returns a run of inputs that belong to no data set, and have nothing to score."""
        n_rows = len(next(iter(inputs.values())))
        masks = {MAIN: torch.ones(n_rows, dtype=torch.bool)}
        return self.on(Batch(inputs=inputs, ids=tuple(range(n_rows)), masks=masks))
