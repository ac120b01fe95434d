"""Proves the layout of one attention site, by trials of the model's own attention module.

A wrong slice has the right shape and raises nothing, but it cannot survive a gauge. A layout makes
three claims, and each is put to a trial that it fails if it is wrong:

1. *These rows are a head's values, and these columns read them.* A gauge on those values must
   reach that head's output, and must be undone by those columns. See `_prove_values`.
2. *A head is no larger than this.* Where a full gauge passes, which mixes all of a head's
   coordinates, they share one attention pattern. Where only a narrower gauge passes, Q and K have
   to show that. See `_check_head_size_by_queries`.
3. *A head is no smaller than this.* Half a head survives every gauge, so neighbouring heads must
   be seen to attend differently. See `_check_heads_differ`.

The rows of Q and K are proved in `boundaries.py`. Where they fail, the site can do without them.
"""

import math
from dataclasses import replace

from headgauge.models.attached.site import Site, ValueGauge
from headgauge.models.hooking.tracing import Call
from headgauge.models.layout.boundaries import (
    each_head_is_several,
    keys_reach_other_positions,
    rows_steer_their_heads,
)
from headgauge.models.layout.locate import LayoutError
from headgauge.models.layout.trial import Trial
from headgauge.tolerances import relative_error

# A gate on the values lets only diagonal matrices through, and a norm or a clip only signs.
_GAUGES_WIDEST_FIRST: tuple[ValueGauge, ...] = ("full", "diagonal", "sign")


class GaugeNotCarried(LayoutError):
    """Says that no gauge on the values changes the heads' output as it should."""


class NoHeadBoundary(LayoutError):
    """Says that V and O match, but only under a gauge too narrow to show where a head ends."""

    def __init__(self) -> None:
        super().__init__(
            "only a diagonal gauge holds, and Q and K showed no head boundary, so the head size is "
            "wrong or scores are mixed across heads"
        )


def prove(site: Site, call: Call, *, query_key_verdict: bool | None = None) -> None:
    """Proves the layout of `site` on a recorded call, or raises LayoutError with what failed.

    It sets the site's `value_gauge`, `carried` and `proof`, and drops Q and K from its `rows`
    unless they pass a proof of their own. `query_key_verdict` stands in for that proof, where a
    site of the same build has been through it.
    """
    try:
        _run_trials(site, call, query_key_verdict)
    except GaugeNotCarried as not_carried:
        if site.architecture.fusion == "tied":
            raise
        # Other values may stand beside the projected ones or be added to them, and no gauge
        # reaches those. What the projected values alone contribute must then pass the same trials.
        try:
            _run_trials(site, call, query_key_verdict, without_other_values=True)
        except LayoutError:
            raise not_carried from None
        if site.carried == "sign":  # A sigmoid gate, less its value at zero, would pass for values.
            raise
        site.value_gauge = "none"
        site.other_values = "memory" if _holds_memory(site) else "added"


def _run_trials(
    site: Site, call: Call, query_key_verdict: bool | None, *, without_other_values: bool = False
) -> None:
    if site.architecture.fusion == "tied":
        _prove_keys_as_values(site, call)
        return
    trial = Trial(site, call, without_other_values=without_other_values)
    _prove_values(trial)
    if site.carried == "full":
        _check_heads_differ(trial)
    if query_key_verdict is None:
        query_key_verdict = _query_and_key_hold(trial)
    if not query_key_verdict:
        site.rows = {"v": site.rows["v"]}
    if site.carried != "full":
        _check_head_size_by_queries(trial)


def _prove_values(trial: Trial) -> None:
    """Proves which rows are each head's values, and finds the widest gauge that they allow.

    It multiplies each head's `W_V` by a random matrix `R` of its own, and its `W_O` by `R⁻¹`. That
    head's output must then be `z R`. If the rows were queries, keys or another head's values, the
    pattern would move or the wrong matrix would arrive, and the error would be of order one.

    The widest kind of `R` that passes becomes `site.carried`. The widest that also leaves the
    module's output as it was becomes `site.value_gauge`.
    """
    site = trial.site
    z_errors: dict[ValueGauge, float] = {}
    site.value_gauge = "none"
    for kind in _GAUGES_WIDEST_FIRST:
        z_error, output_error = trial.value_gauge_errors(trial.random_gauge(kind, site.d_head))
        z_errors[kind] = z_error
        if not z_error <= trial.tolerance:
            continue
        if site.out is None:  # Nothing could undo a gauge.
            break
        if output_error <= trial.tolerance:
            site.value_gauge = kind
            break
    carried = [kind for kind, error in z_errors.items() if error <= trial.tolerance]
    if not carried:
        raise GaugeNotCarried(
            f"a gauge on the values did not carry through (error {z_errors['full']:.1g})"
        )
    site.carried = carried[0]
    site.proof = {"error": z_errors[site.carried], "tolerance": trial.tolerance}


def _check_heads_differ(trial: Trial) -> None:
    """Refuses a head size that is too small, which no gauge can show.

    It hands each key-value head the values of its neighbour. Real heads attend differently, so
    none then gives its neighbour's output. Two halves of one head share a pattern, and one would.
    """
    control_error = _error_with_neighbours_values(trial)
    trial.site.proof["control"] = control_error
    if not control_error > 3 * trial.tolerance:  # It must lie clearly beyond rounding.
        raise LayoutError("neighbouring heads attend as one, so the head size is too small")


def _error_with_neighbours_values(trial: Trial) -> float:
    """Returns how near any head comes to its neighbour's output, on its neighbour's values."""
    site = trial.site
    if len(site.kv_heads) == 1:
        return math.inf
    shifted = {name: tensor.roll(1, 0) for name, tensor in trial.weights.of_role("V").items()}
    z, _ = trial.run(replace(trial.weights, **shifted))
    heads = site.groups.flatten()
    neighbours = site.groups.roll(1, 0).flatten()
    return min(
        relative_error(z[:, head], trial.z[:, neighbour])
        for head, neighbour in zip(heads, neighbours, strict=True)
    )


def _query_and_key_hold(trial: Trial) -> bool:
    """Returns whether the layout names rows for Q and K, and they do what queries and keys do."""
    if "q" not in trial.site.rows or "k" not in trial.site.rows:
        return False
    return rows_steer_their_heads(trial) and keys_reach_other_positions(trial)


def _check_head_size_by_queries(trial: Trial) -> None:
    """Refuses a head size that only a diagonal gauge vouches for.

    Such a gauge treats each coordinate by itself, so it passes wherever the heads are taken to
    end. The size then stands only if Q and K were proved, which shows the boundaries too.
    """
    if "q" not in trial.site.rows:
        raise NoHeadBoundary
    if each_head_is_several(trial):
        raise LayoutError("the parts of one head attend differently, so it is several heads")


def _prove_keys_as_values(site: Site, call: Call) -> None:
    """Proves a site whose keys serve as its values.

    A gauge on those would move the pattern, so the values are proved while the queries are zero.
    All heads then attend alike, so their boundaries need a second trial, with queries.
    """
    _prove_values(Trial(site, call, zero_queries=True))
    site.value_gauge = "none"  # With real queries, any gauge would change the function.
    if not rows_steer_their_heads(Trial(site, call)):
        raise NoHeadBoundary
    site.rows = {"v": site.rows["v"]}


def _holds_memory(site: Site) -> bool:
    """Says whether a parameter of the attention module itself is shaped like values."""
    value_widths = (site.d_head, len(site.kv_heads) * site.d_head)
    parameters = site.attention.parameters(recurse=False)
    return any(p.ndim > 1 and p.shape[-1] in value_widths for p in parameters)
