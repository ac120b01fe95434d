"""Chooses the heads and the strength with the most effect within a limit on the side effect."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headgauge.heads import Head
from headgauge.progress import progress_bar
from headgauge.steering.estimates import Estimates
from headgauge.steering.trials import Trials, Vectors, scaled

_N_CHECKED = 16  # So many of the best heads are checked exactly.
_SMALL_HARM = 0.01  # A head that lowers the effect by less stays in.
_SET_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32)
# A head is charged at least this share of the limit. Otherwise those that do nothing would lead.
_LEAST_CHARGE = 1 / 16
_MOST_STRENGTH = 8.0
_MOST_TRIES = 6  # For the strength of one set.
_NEAR_THE_LIMIT = 0.9
_AROUND_THE_BEST = (0.5, 0.75, 1.5)  # Factors of its strength, which are tried too.


class Setting(NamedTuple):
    """Holds some heads and a strength, and what they did on the rows that choose."""

    heads: tuple[Head, ...]
    strength: float
    effect: float
    kl: float


class Search:
    """Tries settings exactly, and keeps them all in `tried`."""

    def __init__(
        self, trials: Trials, vectors: Vectors, rows: Sequence[int], max_kl: float
    ) -> None:
        self._trials = trials
        self._vectors = vectors
        self._rows = rows
        self._max_kl = max_kl
        self.tried: dict[tuple[tuple[Head, ...], float], Setting] = {}

    @property
    def best(self) -> Setting | None:
        """Returns the setting with the most effect, among those within the limit."""
        allowed = [s for s in self.tried.values() if s.kl <= self._max_kl and s.effect > -math.inf]
        return max(allowed, key=lambda setting: setting.effect, default=None)

    def measure(self, heads: Sequence[Head], strength: float) -> Setting:
        shifts = scaled(self._vectors, heads, strength)
        effect, kl = self._trials.effect(self._rows, shifts), self._trials.kl(shifts)
        setting = Setting(tuple(heads), strength, effect.value, kl.value)
        self.tried[setting.heads, strength] = setting
        return setting

    def ranked_sets(self, estimates: Estimates, strength: float | None) -> list[list[Head]]:
        """Returns ever larger sets of the heads that have the most effect for their side effect."""
        # A multiple of the effect that a head would have at the limit, to first order.
        merits = estimates.effects / np.sqrt(estimates.kls + _LEAST_CHARGE * self._max_kl)
        order = np.argsort(-merits, kind="stable")[: max((merits > 0).sum(), 1)]
        all_heads = list(self._vectors)
        heads = [all_heads[place] for place in order]
        kl_of_checked = max(float(estimates.kls[order[:_N_CHECKED]].sum()), self._max_kl)
        strength = strength or math.sqrt(self._max_kl / kl_of_checked)
        heads[:_N_CHECKED] = self._without_harmful(heads[:_N_CHECKED], strength)
        return [heads[:size] for size in sorted({min(size, len(heads)) for size in _SET_SIZES})]

    def _without_harmful(self, heads: Sequence[Head], strength: float) -> list[Head]:
        """Adds the heads one by one, and leaves out each that lowers the exact effect."""
        kept: list[Head] = []
        effect_of_kept = -math.inf
        with progress_bar("Checking the best heads", len(heads)) as advance:
            for head in heads:
                shifts = scaled(self._vectors, [*kept, head], strength)
                effect = self._trials.effect(self._rows, shifts).value
                if not kept or effect > effect_of_kept - _SMALL_HARM:
                    kept.append(head)
                    effect_of_kept = effect
                advance(1)
        return kept

    def try_sets(self, sets: Sequence[Sequence[Head]], strength: float | None) -> None:
        """Tries each set at `strength`, or without one, at strengths up to the limit."""
        with progress_bar("Trying sets of heads", len(sets)) as advance:
            for heads in sets:
                if strength:
                    self.measure(heads, strength)
                else:
                    self._approach_the_limit(heads)
                advance(1)
        if not strength and (best := self.best):
            for factor in _AROUND_THE_BEST:
                self.measure(best.heads, _rounded(min(factor * best.strength, _MOST_STRENGTH)))

    def _approach_the_limit(self, heads: Sequence[Head]) -> None:
        """Takes the KL for a power of the strength: at first the square, and then as measured."""
        aim = (1 + _NEAR_THE_LIMIT) / 2 * self._max_kl
        last, power = self.measure(heads, 1.0), 2.0
        for _ in range(_MOST_TRIES - 1):
            if _NEAR_THE_LIMIT * self._max_kl <= last.kl <= self._max_kl or last.kl <= 0:
                return
            factor = (aim / last.kl) ** (1 / power) if math.isfinite(last.kl) else 0.25
            strength = _rounded(min(factor * last.strength, _MOST_STRENGTH))
            if (last.heads, strength) in self.tried:
                return
            new = self.measure(heads, strength)
            if 0 < new.kl < math.inf and math.isfinite(last.kl):
                power = max(math.log(new.kl / last.kl) / math.log(strength / last.strength), 1)
            last = new


def _rounded(strength: float) -> float:
    """Keeps three digits, so that the strength that is printed is the one that was measured."""
    return float(f"{strength:.3g}")
