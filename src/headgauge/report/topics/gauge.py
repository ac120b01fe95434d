"""Writes the findings on gauges, which change a model's weights and keep its function."""

import math
from collections.abc import Iterator, Sequence

from headgauge.report.words import at_most, count, listed, percent
from headgauge.results.gauge import Flip, Regauging
from headgauge.results.results import Sections

_ROUNDING_DRIFT = 1e-6  # A direction that turns by no more than this has not moved.
_DRIFT_SCALE = "on a scale where 1 is a right angle"
_WHAT_GAUGES_DO = {
    "orthogonal": "rotates each head's values",
    "query-key": "mixes the coordinates of each head's queries and keys",
    "permutation": "reorders the heads",
    "norm": "trades scale between a norm and the weights after it",
}
_DIRECTION_NAMES = {
    "output_direction": "the strongest direction of W_O",
    "ov_signature": "the direction that W_V W_O reads most",
    "response_signature": "the direction that a head writes most on the data",
    "query_direction": "the strongest direction of W_Q",
}


def sentences(results: Sections) -> Iterator[str]:
    """Says how the model was rewritten, or which measures of its weights a gauge moves."""
    if results.regauging:
        yield from _rewriting(results.regauging)
    sweep = results.gauge.sweep if results.gauge else ()
    value_flips = [
        flip for flip in sweep if flip.kind == "value" and math.isfinite(flip.direction_drift)
    ]
    if value_flips:
        yield from _value_gauge(value_flips)
    for flip in sweep:
        # Beside the value gauge, a gauge that moves nothing is not worth a sentence.
        if flip.kind != "value" and (_turned_directions(flip) or not value_flips):
            yield _other_gauge(flip)


def _rewriting(regauging: Regauging) -> Iterator[str]:
    verb = "was" if len(regauging.layers) == 1 else "were"
    yield (
        f"{count(len(regauging.layers), 'layer')} {verb} given other weights that compute the same "
        f"function (gauge: {', '.join(regauging.kinds)}). In {regauging.dtype}, the relative "
        f"change of the model's output is {regauging.output_error:.1e}."
    )
    if regauging.ties:
        yield (
            f"The canonical form is not unique for {listed(regauging.ties)}, whose weights have "
            "equal singular values or norms, or less than full rank."
        )


def _value_gauge(flips: Sequence[Flip]) -> Iterator[str]:
    """Describes the value gauge whose strength is nearest to 1, by ratio."""
    flip = min(flips, key=lambda flip: abs(math.log(flip.strength or 1e-9)))
    effects = f"turn the strongest direction of W_O by {flip.direction_drift:.2f}, {_DRIFT_SCALE}"
    if math.isfinite(flip.pair_changed):
        effects += (
            f", and change which two heads look most alike in {percent(flip.pair_changed)} of "
            "trials"
        )
    moves = flip.direction_drift > _ROUNDING_DRIFT
    yield (
        ("Measures of a head's output weights W_O alone can mislead. " if moves else "")
        + "A gauge is a change of weights that keeps the model's output (here to within "
        f"{at_most(flip.output_error)}). Random gauges {effects}."
    )
    if flip.circuit_drift <= _ROUNDING_DRIFT:
        yield (
            "The same gauges do not move the product W_V W_O of a head's value and output weights "
            f"(its direction turns by {flip.circuit_drift:.0e}), so prefer measures of that "
            "product."
        )
    elif math.isfinite(flip.circuit_drift):
        yield (
            f"The same gauges turn {_DIRECTION_NAMES['ov_signature']} by {flip.circuit_drift:.0e}."
        )


def _other_gauge(flip: Flip) -> str:
    action = _WHAT_GAUGES_DO.get(flip.kind, "changes the weights")
    turned = _turned_directions(flip)
    effect = f"{listed(turned)}, {_DRIFT_SCALE}" if turned else "none of the directions measured"
    return (
        f"The {flip.kind} gauge {action}, and keeps the model's output to within "
        f"{at_most(flip.output_error)}. That gauge turns {effect}."
    )


def _turned_directions(flip: Flip) -> list[str]:
    """Returns a phrase for each direction that the gauge turns, with the amount."""
    return [
        f"{_DIRECTION_NAMES.get(key, key)} by {shift.drift:.2g}"
        for key, shift in flip.by_measure.items()
        if shift.drift > _ROUNDING_DRIFT
    ]
