"""Holds the results of removing heads."""

from dataclasses import dataclass, field, replace

from headgauge.results.codec import FrozenResult
from headgauge.results.layers import PerLayer, measured
from headgauge.results.sanity import Sanity

_FLOAT32_ROUNDING = 1e-6  # Of a metric, as a share of its size.


@dataclass(frozen=True, kw_only=True, eq=False)
class MetricInfo(FrozenResult):
    """Names the metric by which the model was scored, and says which direction is better."""

    name: str
    unit: str
    higher_is_better: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupEffect(FrozenResult):
    """Holds the damage `delta` of removing `heads` together, and the ends of its 95% interval."""

    heads: tuple[str, ...]
    delta: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Joint(GroupEffect):
    """Holds the damage of removing a group of heads, beside that of random groups.

    Attributes:
        keep_only: Whether `heads` were kept and all others removed, in place of the reverse.
        sum_of_singles: The sum of the damages that the removed heads do one at a time.
        controls: The damage with each random group of `control_heads` in the place of `heads`.
        restored: For each head, how much of the damage goes away when it alone is put back.
        left: The metric without the removed heads.
        recovered: Where `left` lies between a model with no head (0) and the intact one (1).
    """

    keep_only: bool
    sum_of_singles: float
    controls: tuple[float, ...]
    control_heads: tuple[tuple[str, ...], ...] | None = None
    restored: dict[str, float] = field(default_factory=dict)
    left: float | None = None
    recovered: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptRow(FrozenResult):
    """Holds the intact model's prediction for one prompt, at the first scored answer token."""

    prompt: str
    answer: str
    top_token: str
    answer_rank: int  # The likeliest token has rank 1.
    answer_probability: float


@dataclass(frozen=True, kw_only=True, eq=False)
class BeyondMean(FrozenResult):
    """Holds the damage `delta` of putting each head's mean in its place, with its 95% interval.

    That is what is lost of the head's *work*. Zeroing also takes away its constant output.
    """

    delta: PerLayer
    low: PerLayer
    high: PerLayer
    ranking: tuple[str, ...] = field(metadata={"key": "top"})
    n_exact: PerLayer | None = None

    def top(self, k: int | None = None) -> list[str]:
        """Returns the names of the `k` heads that do the most work."""
        return list(self.ranking[:k])


@dataclass(frozen=True, kw_only=True, eq=False)
class Ablation(FrozenResult):
    """Holds the damage `delta` of removing each head alone, with its 95% interval.

    Damage is positive where the model does worse without the head, whatever the metric. `baseline`
    is the metric of the intact model.
    """

    metric: MetricInfo
    mode: str
    baseline: float
    delta: PerLayer
    low: PerLayer
    high: PerLayer
    n: PerLayer  # The number of examples behind each damage.
    n_scored: int  # The number of predictions that the metric averages.
    ranking: tuple[str, ...] = field(metadata={"key": "top"})
    runner: str  # The shortcuts with which the forward passes ran.
    check_error: float  # How far those shortcuts were from a plain forward pass.
    # Of the `n` examples, those measured exactly, where `exact` or `top` used the gradient.
    n_exact: PerLayer | None = None
    resampled_from: str | None = None  # "counterfactuals", "other examples", or both.
    non_finite: tuple[str, ...] = ()  # The heads without which the metric is not finite.
    accuracy: float | None = None
    accuracy_delta: PerLayer | None = None
    joint: Joint | None = None
    raced_top: int | None = None  # With `top`: how many heads were asked for.
    tied: tuple[str, ...] | None = None  # With `top`: the heads that could be in or out of it.
    noise_floor: float | None = None  # The largest difference of a 16-bit damage from float32's.
    sanity: Sanity | None = None
    beyond_mean: BeyondMean | None = None  # Where `audit` or `explain` zeroed the heads.

    def top(self, k: int | None = None) -> list[str]:
        """Returns the names of the `k` most damaging heads."""
        return list(self.ranking[:k])


def rounding_error(baseline: float, damages: PerLayer) -> float:
    """Returns how far float32 may put a damage of nothing from zero, as that of a constant head."""
    largest = max(map(abs, measured(damages).values()), default=0)
    return _FLOAT32_ROUNDING * (abs(baseline) + largest)


def least_real_damage(ablation: Ablation) -> float:
    """Returns the size below which a damage may be rounding, in the precision of the run."""
    return max(ablation.noise_floor or 0, rounding_error(ablation.baseline, ablation.delta))


def with_beyond_mean(zeroed: Ablation, by_mean: Ablation) -> Ablation:
    """Returns `zeroed`, with the damages by the heads' means beside its own."""
    beyond_mean = BeyondMean(
        delta=by_mean.delta,
        low=by_mean.low,
        high=by_mean.high,
        ranking=by_mean.ranking,
        n_exact=by_mean.n_exact,
    )
    return replace(zeroed, beyond_mean=beyond_mean)


def by_work(ablation: Ablation) -> Ablation:
    """Returns `beyond_mean` as an ablation of its own, or `ablation` if that was not measured."""
    if not ablation.beyond_mean:
        return ablation
    return replace(
        ablation,
        **vars(ablation.beyond_mean),
        mode="mean",
        noise_floor=least_real_damage(ablation),
        non_finite=(),
        accuracy_delta=None,
        beyond_mean=None,
    )
