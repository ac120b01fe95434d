"""The order in which heads go: in rounds that renew the statistics, or as chosen elsewhere."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from headgauge.data.dataset import Dataset
from headgauge.engine.scheduling.journal import Journal
from headgauge.heads import Head
from headgauge.models.attached.model import Attached, Point
from headgauge.models.hooking.projection import Affine
from headgauge.progress import track
from headgauge.pruning.choosing.coherence import Coherence
from headgauge.pruning.choosing.costs import Costs, Grouping, Move, cheapest, one_round
from headgauge.pruning.choosing.statistics import Sensitivity, Weighting, accumulate
from headgauge.pruning.draft import Draft
from headgauge.pruning.moments import Moments
from headgauge.pruning.repairing.judge import Judge

_ROUNDS = 4


@dataclass(eq=False)
class _State:
    """All that a killed run needs to go on after a round."""

    coherence: Coherence | None
    statistics: dict[Point, Sensitivity] = field(default_factory=dict)
    shrinkages: dict[Point, float] = field(default_factory=dict)
    moves: list[Move] = field(default_factory=list)
    # After each round: the number of moves, the mended readers, and the held-out loss.
    stages: list[tuple[int, Mapping[Point, Affine], float]] = field(default_factory=list)
    turn: int = 0


class HeadOrder:
    def __init__(
        self,
        model: Attached,
        data: Dataset,
        layers: Sequence[int],
        *,
        grouping: Grouping,
        refit: bool,
        seed: int,
    ) -> None:
        self.model, self.data, self.layers = model, data, layers
        self.grouping, self.refit, self.seed = grouping, refit, seed
        self._state = _State(None if model.spec.task.predicts_tokens else Coherence.of(model))

    @property
    def moves(self) -> Sequence[Move]:
        return self._state.moves

    @property
    def weightings(self) -> dict[Point, Weighting]:
        shrinkages, statistics = self._state.shrinkages, self._state.statistics
        return {point: own.weighting(shrinkages.get(point, 0)) for point, own in statistics.items()}

    @property
    def losses(self) -> dict[int, float]:
        """After each round, by the number of heads removed."""
        return {len(self.heads(n_moves)): loss for n_moves, _, loss in self._state.stages}

    def heads(self, n_moves: int | None = None) -> list[Head]:
        return [head for move in self.moves[:n_moves] for head in move]

    def _learn(self, draft: Draft, turn: int) -> None:
        """Statistics go stale as heads go. Each turn renews them on half of the data."""
        state, ids = self._state, range(turn % 2, self.data.size, 2)
        for point in map(Point, self.layers):
            state.statistics.setdefault(point, Sensitivity.of(point)).fade(0.5)
        if state.coherence:
            state.coherence.fade(0.5)
        with track(f"Scoring heads, round {turn + 1}", len(ids)) as advance:
            accumulate(
                draft,
                self.data,
                ids,
                state.statistics,
                seed=(self.seed, turn),
                advance=advance,
                coherence=state.coherence,
            )

    def rounds(
        self, count: int, judge: Judge, journal: Journal, n_rounds: int = _ROUNDS
    ) -> Iterator[float]:
        """Choose by least squares, and yield the held-out loss after each round."""
        kinds = [_State, Coherence, Sensitivity, Moments, Point, Head]
        state = self._state = journal.load("heads", kinds) or self._state
        yield from [loss for _, _, loss in state.stages]
        for turn in range(state.turn, n_rounds):
            draft = self.draft_after(len(state.moves))
            gone = len(draft.heads)
            if (want := math.ceil(count * (turn + 1) / n_rounds) - gone) < 1:
                continue
            self._learn(draft, turn)
            choose = partial(
                cheapest,
                self.model.sites,
                want=want,
                most=count - gone,
                grouping=self.grouping,
                coherence=state.coherence,
            )
            draft, moves, shrinkages = one_round(draft, state.statistics, choose, repair=self.refit)
            state.moves += moves
            state.shrinkages |= shrinkages
            state.stages.append((len(state.moves), draft.refits, judge.loss(draft)))
            state.turn = turn + 1
            journal.save("heads", state)
            yield state.stages[-1][2]

    def follow(self, moves: Sequence[Move], *, learn: bool) -> None:
        """Take an order that was chosen elsewhere. To `learn` lets each layer be mended."""
        self._state.moves = list(moves)
        for turn in range(2 * learn):
            self._learn(Draft(self.model), turn)

    def draft_after(self, n_moves: int) -> Draft:
        """From the last round before that point, each layer mended on its own where it can be."""
        state = self._state
        done, refits, _ = [(0, {}, 0.0), *(s for s in state.stages if s[0] <= n_moves)][-1]
        start = Draft(self.model, refits=refits).without(self.heads(done))
        rest = state.moves[done:n_moves]
        if not (rest and self.refit and state.statistics):
            return start.without(head for move in rest for head in move)

        def follow(costs: Mapping[int, Costs]) -> list[Move]:
            for move in rest:
                present = self.model.sites[move[0].layer].heads
                costs[move[0].layer].remove([present.index(head.number) for head in move])
            return rest

        touched = {point: state.statistics[point] for point in {Point(m[0].layer) for m in rest}}
        draft, _, shrinkages = one_round(start, touched, follow, repair=True)
        state.shrinkages |= shrinkages
        return draft
