"""Proves which rows are each head's queries and keys, and so where one head ends.

A head's queries and keys set one pattern, which all of its coordinates follow. A change to a part
of them must therefore move every coordinate of that head's output, and nothing else.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from headgauge.models.attached.site import Site
from headgauge.models.hooking.tracing import Call
from headgauge.models.layout.locate import LayoutError
from headgauge.models.layout.trial import (
    HeadOutputs,
    Trial,
    first_position_disturbed,
    several_positions_moved,
)
from headgauge.tolerances import relative_error

Coordinates = Bool[Tensor, "head coordinate"]  # Marks some rows of Q or K, or some columns of z.
# A norm's epsilon bends parallel outputs a little, while two patterns differ by order one.
_PARALLEL_TOLERANCE = 1e-2


def rows_steer_their_heads(trial: Trial) -> bool:
    """Returns whether each head's rows of Q and of K move that head, all of it, and no other.

    It negates half of the rows of some heads, for several subsets of heads. Rows that belong to
    another head would move that head. Where two heads are taken for one, the second would not
    move. Where one head is taken for two, the half that was left alone would move.
    """
    site = trial.site
    key_role = "k" if "k" in site.rows else "v"  # The keys may serve as the values.
    if site.rows["q"].index.shape[1] != site.rows[key_role].index.shape[1]:
        return False
    # A head has queries of its own, and shares the keys of its key-value head.
    owners = {"q": torch.arange(len(site.heads)), key_role: site.kv_head_of}
    for role, owner_of_head in owners.items():
        for is_chosen, negated in _rows_to_negate(*site.rows[role].index.shape):
            should_move = is_chosen[owner_of_head][:, None]
            if not (_moved_by_negating(trial, role, negated) == should_move).all():
                return False
    return True


def keys_reach_other_positions(trial: Trial) -> bool:
    """Returns whether the rows of K are keys, and not queries, which steer a head just as well.

    It disturbs them at one position. Every position that attends to that one reads its key, while
    a query matters only to its own position.
    """
    columns_by_layer = trial.site.rows["k"].by_module
    if not columns_by_layer:  # nn.MultiheadAttention has no layer to disturb, and a fixed order.
        return True
    layer, columns = next(iter(columns_by_layer.items()))
    with first_position_disturbed(layer, columns.flatten()):
        z, _ = trial.run(trial.weights)
    return several_positions_moved(z, trial.z)


def each_head_is_several(trial: Trial) -> bool:
    """Returns whether the coordinates of a supposed head follow different attention patterns.

    `rows_steer_their_heads` cannot see that where scores are mixed across heads, since Q and K
    then steer all of them as if they were one.
    """
    if _coordinates_share_a_pattern(trial):
        return False
    if len(trial.site.heads) == 1:
        return True
    # A filter on each coordinate of the values also makes the coordinates differ. Unlike real
    # patterns, it still does so when the queries are zero.
    return _coordinates_share_a_pattern(Trial(trial.site, trial.call, zero_queries=True))


def prove_by_queries(site: Site, call: Call) -> None:
    """Proves a site that makes no values of its own, or raises LayoutError.

    It has no `W_V` to put a gauge on. This is the trial of `rows_steer_their_heads` for queries
    alone, which writes random queries over the output of their projection.
    """
    queries = site.rows["q"]
    generator = torch.Generator().manual_seed(0)
    random_queries = torch.randn(queries.projection.n_out, generator=generator)
    before = _heads_on_queries(site, call, random_queries)
    for is_chosen, negated in _rows_to_negate(*queries.index.shape):
        changed_queries = random_queries.clone()
        changed_queries[queries.index[negated]] *= -1
        after = _heads_on_queries(site, call, changed_queries)
        moved = (after != before).any(0).cpu()
        if not (moved == is_chosen[:, None]).all():
            raise LayoutError("its queries showed no head boundary")


def _rows_to_negate(n_heads: int, size: int) -> Iterator[tuple[Bool[Tensor, " head"], Coordinates]]:
    """Yields subsets of the heads, each with the first half of the rows of those heads.

    There is a subset for each binary digit of a head's number, so for any two heads there is a
    subset that holds only one of them.
    """
    n_digits = max((n_heads - 1).bit_length(), 1)
    in_first_half = torch.arange(size) < max(size // 2, 1)
    for digit in range(n_digits):
        is_chosen = (torch.arange(n_heads) >> digit) % 2 == 0
        yield is_chosen, is_chosen[:, None] & in_first_half


def _moved_by_negating(trial: Trial, role: str, negated: Coordinates) -> Coordinates:
    """Returns which coordinates of `z` move when the `negated` rows of one role change sign."""
    signs = torch.where(negated, -1.0, 1.0).to(trial.z)
    changed = {}
    for name, tensor in trial.weights.of_role(role.upper()).items():
        changed[name] = tensor * (signs[:, None] if name.startswith("W_") else signs)
    z, _ = trial.run(replace(trial.weights, **changed))
    return ((z - trial.z).norm(dim=0) > trial.tolerance * trial.z.norm(dim=0)).cpu()


def _coordinates_share_a_pattern(trial: Trial) -> bool:
    """Returns whether all coordinates of a head follow one pattern, whatever scales them later.

    It gives all of a head's coordinates the same value. With one pattern they all hold the same
    average, so the direction of `z` depends on their scales and not on that value. Two choices of
    the value must then give parallel outputs.
    """

    def heads_with_one_value(column: int) -> HeadOutputs:
        values = trial.weights.of_role("V")
        repeated = {name: t[..., [column]].expand_as(t) for name, t in values.items()}
        z, _ = trial.run(replace(trial.weights, **repeated))
        return z

    direction = nn.functional.normalize(heads_with_one_value(0), dim=2)
    other_z = heads_with_one_value(-1)
    parallel_part = (other_z * direction).sum(2, keepdim=True) * direction
    return relative_error(parallel_part, other_z) <= max(_PARALLEL_TOLERANCE, trial.tolerance)


def _heads_on_queries(site: Site, call: Call, queries: Tensor) -> HeadOutputs:
    """Returns the heads' output when the query projection gives `queries` at every position.

    It runs in the model's own dtype, since the values that the site is handed have that too.
    """

    def overwrite(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        # Near the size of the real queries, the softmax neither flattens nor saturates.
        size = output.float().std().nan_to_num().clamp(0.1, 1)
        return (queries.to(size) * size).to(output).expand_as(output).clone()

    tapped: list[Tensor] = []
    with (
        site.rows["q"].projection.module.register_forward_hook(overwrite),
        site.tap().showing(tapped.append, 1),
    ):
        call.repeat(site.attention)
    return tapped[0][0].float()
