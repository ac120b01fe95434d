"""Naming heads by their attention patterns, with the causal evidence beside each role."""

from collections.abc import Mapping, Sequence

from headgauge.ablation.joint import joint
from headgauge.heads import Layer, head_names, parse_heads
from headgauge.probes.table import Swept
from headgauge.results.layers import PerLayer, measured, ranked
from headgauge.results.probes import Probe, RoleEvidence, RoleGrade, Roles

_MOST_OF_ITS_ATTENTION = 0.5
_SOME_WAY = 0.1  # Of the way from chance to all of its attention.
_SELECTIVE_NATS = 0.1
_N_RESTORED = 5


def roles_from_patterns(layers: Sequence[Layer], scores: Mapping[str, PerLayer]) -> Roles:
    def above(values: PerLayer) -> tuple[str, ...]:
        known = measured(values)
        return head_names(layers, (h for h in ranked(values) if known[h] > _MOST_OF_ITS_ATTENTION))

    return Roles(**{role: above(values) for role, values in scores.items()})


def grade(
    layers: Sequence[Layer], scores: PerLayer, low: PerLayer, high: PerLayer, chance: float
) -> RoleGrade:
    """A head has partly formed a role if it is surely some way from chance, and under the role."""
    least, known, sure = chance + _SOME_WAY * (1 - chance), measured(scores), measured(low)
    partly = (
        head
        for head in ranked(scores)
        if least < known[head] <= _MOST_OF_ITS_ATTENTION and sure.get(head, 0) > chance
    )
    return RoleGrade(chance=chance, low=low, high=high, partly=head_names(layers, partly))


def roles_from_ablation(layers: Sequence[Layer], dup: Probe) -> Roles:
    """Heads whose loss hurts `dup` beyond noise, and clearly more than anything else."""
    selectivity, low = measured(dup.selectivity), measured(dup.low)
    heads = (
        head
        for head in ranked(dup.selectivity)
        if selectivity[head] > _SELECTIVE_NATS and low.get(head, 0) > 0
    )
    return Roles(induction_candidates=head_names(layers, heads))


def evidence(roles: Roles, swept: Swept, dup: Probe, *, seed: int) -> dict[str, RoleEvidence]:
    """Every role is tried on `dup`, the task on which it was seen."""
    engine, by_role = swept.engine, {}
    ids = engine.data.ids_scored_by(swept.mask)
    for role, names in roles.items():
        if names and role != "sink":  # Looking at nothing is no job to take away.
            heads = parse_heads(engine.model.layers, names)
            restore = heads[:_N_RESTORED] if len(heads) > 1 else ()
            effect = joint(
                engine,
                heads,
                measured(dup.delta),
                seed=seed,
                restore=restore,
                mask=engine.masks.index(swept.mask),
                ids=ids,
            )
            by_role[role] = RoleEvidence(probe="dup", joint=effect)
    return by_role
