"""Two checkpoints, head by head and weight by weight, up to gauge."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from headgauge.errors import HeadgaugeError, some
from headgauge.gauge.other_weights import differences, foldable_norm
from headgauge.geometry.spectra import storage_precision
from headgauge.heads import Head, all_heads, head_name, head_names
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.standing import unedited
from headgauge.progress import track
from headgauge.results.comparison import Comparison, Match
from headgauge.tolerances import relative_error

TOLERANCE = 1e-4
_SKETCH, _N_SHUFFLES = 48, 8
_BEYOND_CHANCE = 4  # Standard deviations of the shuffled matchings; one in 140 goes beyond.


@dataclass(frozen=True, eq=False)
class _Circuits:
    """Each head's circuits as `left @ right.T`, with the norm and the biases folded in."""

    ov: tuple[Tensor, Tensor]
    qk: tuple[Tensor, Tensor] | None


def _circuits(model: Attached, position: int) -> _Circuits:
    weights = model.weights(position).to(torch.float64, "cpu")
    if norm := foldable_norm(model, model.sites[position]):
        weights = norm.folded(weights)
    given = weights.tensors()

    def reader(role: str) -> Tensor:
        weight = given[f"W_{role}"]
        bias = given.get(f"b_{role}", torch.zeros_like(weight[:, 0]))
        whole = torch.cat([weight, bias[:, None]], dim=1)
        return whole if role == "Q" else whole[weights.kv_head_of]

    values = reader("V")
    identity = torch.eye(values.shape[2]).to(values).expand(len(values), -1, -1)
    ov = values, given["W_O"].mT if "W_O" in given else identity
    return _Circuits(ov, (reader("Q"), reader("K")) if "W_Q" in given else None)


@functools.cache
def _projection(size: int, side: int) -> Tensor:
    generator = torch.Generator().manual_seed(side)
    noise = torch.randn(size, min(size, _SKETCH), generator=generator, dtype=torch.float64)
    return torch.linalg.qr(noise).Q.T


def _shuffled(projection: Tensor, width: int, draw: int) -> Tensor:
    """As if the model's `width` coordinates had other places and signs. Draw 0 leaves them."""
    if not draw or projection.shape[1] not in (width, width + 1):  # The last may be the bias's.
        return projection
    generator = torch.Generator().manual_seed(draw)
    order, signs = (
        torch.randperm(width, generator=generator),
        torch.randn(width, generator=generator),
    )
    return torch.cat([projection[:, order] * signs.sign(), projection[:, width:]], dim=1)


def _sketches(model: Attached, positions: Sequence[int], with_qk: bool, n_draws: int) -> Tensor:
    """As (draw, head, short vector), whose inner products are near the circuits' mean cosine."""
    rows = []
    for position in positions:
        found, width = _circuits(model, position), model.sites[position].rows["v"].projection.n_in
        pieces = []
        for factors in (found.ov, found.qk) if with_qk and found.qk else (found.ov,):
            left, right = (
                torch.stack(
                    [_shuffled(_projection(t.shape[1], side), width, d) for d in range(n_draws)]
                ).float()[:, None]
                @ t.float()
                for side, t in enumerate(factors)
            )
            pieces.append(torch.nn.functional.normalize((left @ right.mT).flatten(2), dim=2))
        rows.append(torch.cat(pieces, dim=2) / math.sqrt(len(pieces)))
    return torch.cat(rows, dim=1)


def _pairs(a: Attached, b: Attached) -> tuple[list[tuple[Head, Head]], np.ndarray]:
    """Within each layer where the models have the same layers, else across a whole stack.

    The best assignment looks like something even between unrelated models. So its mean cosine comes
    with that of the best assignments after `b`'s coordinates were shuffled.
    """
    by_layer = [site.name for site in a.sites] == [site.name for site in b.sites]
    with_qk = all("q" in site.rows for site in (*a.sites, *b.sites) if site.heads)

    def pools(model: Attached) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for i, site in enumerate(model.sites):
            if site.heads:
                found.setdefault(site.name if by_layer else site.architecture.stack, []).append(i)
        return found

    pairs, of_b, totals = [], pools(b), np.zeros(1 + _N_SHUFFLES)
    for key, positions in pools(a).items():
        if key in of_b:
            sides = (a, positions), (b, of_b[key])
            heads = [[Head(i, h) for i in own for h in m.sites[i].heads] for m, own in sides]
            alike = _sketches(*sides[0], with_qk, 1) @ _sketches(*sides[1], with_qk, len(totals)).mT
            best = [linear_sum_assignment(one, maximize=True) for one in alike.numpy()]
            totals += [one[chosen].sum() for one, chosen in zip(alike.numpy(), best, strict=True)]
            pairs += [(heads[0][i], heads[1][j]) for i, j in zip(*best[0], strict=True)]
    return pairs, totals / max(len(pairs), 1)


def _closeness(
    first: tuple[Tensor, Tensor] | None, i: int, second: tuple[Tensor, Tensor] | None, j: int
) -> tuple[float, float]:
    """The cosine and the relative distance of two circuits, from their thin factors."""
    if first is None or second is None or first[1].shape[1] != second[1].shape[1]:
        return math.nan, math.nan
    x, y = [t[i] for t in first], [t[j] for t in second]
    xx, yy, xy = (
        float(((p[0].T @ q[0]) * (p[1].T @ q[1])).sum()) for p, q in ((x, x), (y, y), (x, y))
    )
    cosine = min(xy / math.sqrt(xx * yy), 1) if xx * yy > 0 else math.nan
    return cosine, math.sqrt(max(xx + yy - 2 * xy, 0) / max(xx, yy, 1e-300))


def _matches(a: Attached, b: Attached, pairs: Sequence[tuple[Head, Head]]) -> dict[Head, Match]:
    of_a, of_b = (functools.lru_cache(1)(functools.partial(_circuits, m)) for m in (a, b))
    matches = {}
    with track("Compare", len(pairs)) as advance:
        for x, y in sorted(pairs, key=lambda pair: (pair[0].layer, pair[1].layer)):
            i, j = a.sites[x.layer].heads.index(x.number), b.sites[y.layer].heads.index(y.number)
            ov = _closeness(of_a(x.layer).ov, i, of_b(y.layer).ov, j)
            qk = _closeness(of_a(x.layer).qk, i, of_b(y.layer).qk, j)
            matches[x] = Match(
                a=head_name(a.layers, x),
                b=head_name(b.layers, y),
                similarity=ov[0],
                ov_distance=ov[1],
                qk_similarity=qk[0],
                qk_distance=qk[1],
            )
            advance(1)
    return matches


def _unmatched(
    a: Attached, b: Attached, pairs: Sequence[tuple[Head, Head]]
) -> list[tuple[str, ...]]:
    return [
        head_names(m.layers, sorted({*all_heads(m.layers)} - {pair[side] for pair in pairs}))
        for side, m in enumerate((a, b))
    ]


def by_behaviour(
    a: Attached, b: Attached, of_weights: Comparison, alike: Float[np.ndarray, "of_a of_b"]
) -> Comparison:
    """The same verdict, with the heads matched by the likeness of their attention."""
    heads, best = [all_heads(m.layers) for m in (a, b)], linear_sum_assignment(alike, maximize=True)
    pairs = [(heads[0][i], heads[1][j]) for i, j in zip(*best, strict=True)]
    with a.evaluating(), b.evaluating(), unedited():
        matches, left = _matches(a, b, pairs), _unmatched(a, b, pairs)
    likenesses = zip(pairs, alike[best].tolist(), strict=True)
    return replace(
        of_weights,
        matched_by="behaviour",
        matches=tuple(replace(matches[x], likeness=value) for (x, _), value in likenesses),
        unmatched_a=left[0],
        unmatched_b=left[1],
    )


def compare_models(a: Attached, b: Attached) -> Comparison:
    a.require("weights")
    b.require("weights")
    widths = [sorted({site.rows["v"].projection.n_in for site in m.sites}) for m in (a, b)]
    if widths[0] != widths[1]:
        raise HeadgaugeError(
            f"{a.name} is {some(widths[0])} wide and {b.name} {some(widths[1])}, so their heads "
            "work in different spaces and cannot be compared."
        )
    with a.evaluating(), b.evaluating(), unedited():
        pairs, (score, *shuffled) = _pairs(a, b)
        matches = _matches(a, b, pairs)
        others, lone = differences(a, b, pairs)
        output = _output_distance(a, b)
    moved = [m for m in matches.values() if m.ov_distance > TOLERANCE or m.qk_distance > TOLERANCE]
    left = _unmatched(a, b, pairs)
    faults = {
        f"{len(moved)} of {len(matches)} matched heads moved": moved,
        f"no match for {len(left[0]) + len(left[1])} of the heads": left[0] + left[1],
        f"other weights differ ({some(others, 1)})": others,
        f"weights in one model only ({some(lone, 1)})": lone,
        f"their outputs on one input differ by {output:.2g}": output > 10 * TOLERANCE,
        "their outputs are of different kinds": math.isnan(output),
    }
    reasons = [reason for reason, found in faults.items() if found]
    rounding = (
        max(storage_precision(m.weights(pairs[0][k].layer).W_V) for k, m in enumerate((a, b)))
        if pairs
        else 0
    )
    if moved and max(m.ov_distance for m in moved) < rounding:
        reasons.append("the heads differ by no more than 16-bit rounding would make them")
    return Comparison(
        model_b=b.name,
        equivalent=not reasons,
        reasons=tuple(reasons),
        tolerance=TOLERANCE,
        matches=tuple(matches[head] for head in sorted(matches)),
        unmatched_a=left[0],
        unmatched_b=left[1],
        other_weights=others,
        output_distance=output,
        match_score=float(score),
        chance_score=float(np.mean(shuffled)),
        beyond_chance=bool(score > np.mean(shuffled) + _BEYOND_CHANCE * np.std(shuffled, ddof=1)),
    )


def _output_distance(a: Attached, b: Attached) -> float:
    """Equal circuits are not enough where rotary positions or gates stand between the factors."""
    if (a.spec.task, a.spec.vocab_size) != (b.spec.task, b.spec.vocab_size):
        return math.nan
    if [t.shape for t in a.example.values()] != [t.shape for t in b.example.values()]:
        return math.nan
    first, second = a.run_example(), b.run(a.example)
    return relative_error(second, first) if first.shape == second.shape else math.nan
