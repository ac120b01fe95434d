"""Holds the cut model while it is trained, and says how far it is from the intact one."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from headgauge.batch import Batch
from headgauge.engine.observing.heads import real_positions
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.outputs import ALL_ROWS, Output
from headgauge.models.attached.points import Point
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.hooking.tap import Activations
from headgauge.models.loading.opening import reattach
from headgauge.pruning.choosing.statistics import Weighting
from headgauge.pruning.draft import Draft
from headgauge.pruning.repairing.fit import squared_sizes
from headgauge.pruning.shipping.surgery import pruned_copy
from headgauge.tasks import Targets

# Of the loss. States teach something at every position, where an output may be a single number.
_SHARE_OF_STATES = 0.8
_States = dict[Point, list[Activations]]  # At each point, for each use of its block.


class Errors(NamedTuple):
    """Holds the two ways in which the student differs from the teacher on one batch."""

    of_output: Tensor
    of_states: Tensor


class Student:
    """Holds a copy of the cut model in at least 32 bits, and the parameters that are trained."""

    def __init__(
        self,
        draft: Draft,
        kinds_cut: Collection[str],
        teacher: Runner,
        weightings: Mapping[Point, Weighting],
    ) -> None:
        source = draft.model
        cut = pruned_copy(draft, kinds_cut, stock=False)
        dtype = torch.promote_types(source.dtype, torch.float32)
        self.model = reattach(cut, independent_copy(cut.module, dtype=dtype))
        self.parameters = _trained_parameters(self.model.module, source.spec.vocab_size)
        self._runner = Runner(self.model)
        self._teacher = teacher
        # Units that are only zeroed must stay so. With no output, their rows get no gradient.
        zeroed = {
            point: draft.gone[point] for point in draft.narrowed if point.kind not in kinds_cut
        }
        self._variant = Draft(self.model, zeroed).variant
        kept = [n for n in range(len(source.blocks)) if n not in draft.removed_blocks]
        self._teachers_point = {
            Point(place, "block_out"): Point(draft.last_block_stood_for(block), "block_out")
            for place, block in enumerate(kept)
        }
        # A position counts at a block's end as much as it does at the block's last reader.
        self._weightings = {
            Point(source.block_number(point), "block_out"): weightings[point]
            for point in sorted(weightings, key=source.moment)
        }

    def gradients(self, batch: Batch, scales: Tensor | None) -> tuple[Errors, tuple[Tensor, ...]]:
        """Returns the errors on a batch, and the gradient of their blend, each over its scale.

        Without `scales`, those are the errors themselves.
        """
        wanted: _States = defaultdict(list)
        states: _States = defaultdict(list)
        with self._teacher.model.evaluating():
            teachers_output = self._teacher.on(batch).output_watched(
                self._teachers_point.values(), lambda point, x: wanted[point].append(x.clone())
            )
            teachers_rows = teachers_output.dense(ALL_ROWS)
        errors: list[Errors] = []

        def objective(output: Output) -> Tensor:
            targets = self.model.spec.task.targets
            of_output = _output_error(output.dense(ALL_ROWS), teachers_rows, targets)
            both = torch.stack([of_output, self._state_error(batch, states, wanted).to(of_output)])
            errors.append(Errors(*both.detach()))
            relative = both / (both.detach() if scales is None else scales).clamp_min(1e-20)
            return relative[0].lerp(relative[1], _SHARE_OF_STATES)

        run = self._runner.on(batch)
        with run.watching(self._teachers_point, lambda point, x: states[point].append(x.clone())):
            tensors = list(self.parameters.values())
            gradients = run.gradients(objective, tensors=tensors, variant=self._variant)
        return errors[0], tuple(gradients.of_tensors)

    def _state_error(self, batch: Batch, states: _States, wanted: _States) -> Tensor:
        """Returns the relative squared error of the residual stream, averaged over the blocks."""
        errors = [torch.zeros(())]
        for point, uses in states.items():
            teachers_point = self._teachers_point[point]
            for state, target in zip(uses, wanted[teachers_point], strict=True):
                weights = real_positions(self.model.blocks[point.layer].site, batch.inputs, state)
                if weighting := self._weightings.get(teachers_point):
                    weights = weights * weighting.by_position(weights.shape[1]).to(state.device)
                counted = weights > 0
                actual, expected = state[counted].flatten(1), target.to(state)[counted].flatten(1)
                sizes = squared_sizes(actual.detach(), expected)
                relative = (actual - expected).square().sum(1) / sizes
                weights = weights[counted].to(relative)
                errors.append((weights @ relative / weights.sum().clamp_min(1e-20)).cpu())
        return torch.stack(errors).sum() / max(len(errors) - 1, 1)

    def weights_in(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns copies of the trained parameters on the CPU, rounded to `dtype`."""
        return {
            name: parameter.detach().to("cpu", dtype, copy=True)
            for name, parameter in self.parameters.items()
        }

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.data = weights[name].to(parameter, copy=True)

    @contextmanager
    def holding(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Runs the model on other `weights` for a moment."""
        own = {name: parameter.data for name, parameter in self.parameters.items()}
        self.load(weights)
        try:
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = own[name]


def _trained_parameters(module: nn.Module, vocab_size: int | None) -> dict[str, nn.Parameter]:
    """Returns all but the tables of tokens and positions, most of whose rows are seldom met."""
    frozen = {
        parameter
        for part in module.modules()
        if isinstance(part, nn.Embedding) or getattr(part, "out_features", 0) == vocab_size
        for parameter in part.parameters(recurse=False)
    }
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if parameter not in frozen and parameter.is_floating_point() and parameter.numel()
    }


def _output_error(actual: Tensor, expected: Tensor, targets: Targets) -> Tensor:
    """Returns the KL divergence over a vocabulary, and otherwise the mean squared error.

    A sure classifier's probabilities say little, so its logits are compared.
    """
    expected = expected.to(actual)
    is_possible = expected > torch.finfo(torch.float16).min  # The rest is ruled out, as padding is.
    if targets is Targets.TOKENS:
        chances, log_actual = expected.softmax(1), actual.log_softmax(1).where(is_possible, 0)
        return functional.kl_div(log_actual, chances, reduction="batchmean")
    return (actual - expected).where(is_possible, 0).square().mean()
