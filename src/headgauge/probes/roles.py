"""Gives heads their roles, and measures what removing the heads of each role costs."""

from collections.abc import Mapping, Sequence

from headgauge.ablation.cover import GroupChanges, with_singles
from headgauge.ablation.joint import JointTrial
from headgauge.heads import Layer, head_names, parse_heads
from headgauge.probes.table import SweptProbe
from headgauge.results.ablation import least_real_damage
from headgauge.results.layers import PerLayer, measured, ranked, value_of
from headgauge.results.probes import Probe, RoleEvidence, RoleGrade, Roles

_WHOLE_ROLE_SCORE = 0.5  # A head has a role if it spends more than this share of attention on it.
_PARTIAL_ROLE_RISE = 0.1  # As a share of the way from chance to a score of 1.
_LEAST_SELECTIVITY = 0.1  # In nats.
_N_RESTORED = 5
_FEWEST_FOR_CONTROLS = 2  # They have no interval, and get half of the examples.


def roles_from_patterns(layers: Sequence[Layer], scores: Mapping[str, PerLayer]) -> Roles:
    """Gives each role to the heads that spend most of their attention on it."""
    holders = {}
    for role, table in scores.items():
        score = measured(table)
        heads = [head for head in ranked(table) if score[head] > _WHOLE_ROLE_SCORE]
        holders[role] = head_names(layers, heads)
    return Roles(**holders)


def grade(
    layers: Sequence[Layer], scores: PerLayer, low: PerLayer, high: PerLayer, chance: float
) -> RoleGrade:
    """Finds the heads that have partly formed a role: clearly above chance, but short of it."""
    least_score = chance + _PARTIAL_ROLE_RISE * (1 - chance)
    score = measured(scores)
    lower_bound = measured(low)
    partly = [
        head
        for head in ranked(scores)
        if least_score < score[head] <= _WHOLE_ROLE_SCORE and lower_bound.get(head, 0) > chance
    ]
    return RoleGrade(chance=chance, low=low, high=high, partly=head_names(layers, partly))


def roles_from_ablation(dup: Probe, swept: SweptProbe) -> Roles:
    """Finds the heads whose removal hurts `dup` beyond noise, and more than it hurts other data.

    A head for whose constant output alone that holds is none of them, so its work must matter too.
    """
    selectivity = measured(dup.selectivity)
    lower_bound = measured(dup.low)
    candidates = [
        head
        for head in ranked(dup.selectivity)
        if selectivity[head] > _LEAST_SELECTIVITY and lower_bound.get(head, 0) > 0
    ]
    if candidates:
        work = swept.work_of(candidates)
        candidates = [
            head
            for head in candidates
            if value_of(work.delta, head) > _LEAST_SELECTIVITY and value_of(work.low, head) > 0
        ]
    return Roles(induction_candidates=head_names(swept.engine.model.layers, candidates))


def evidence(roles: Roles, swept: SweptProbe, *, seed: int) -> dict[str, RoleEvidence]:
    """Takes away the work of each role's heads, on the probe `dup` where the role was seen."""
    engine, mask, ids = swept.engine.keeping_constants(), swept.mask, swept.ids
    holders = {
        role: tuple(parse_heads(engine.model.layers, names))
        for role, names in roles.items()
        if names and role != "sink"  # A sink does no job that could be taken away.
    }
    if not holders:
        return {}
    trials = {
        role: JointTrial(engine, heads, seed=seed, restore=heads[:_N_RESTORED] if heads[1:] else ())
        for role, heads in holders.items()
    }
    groups = [group for trial in trials.values() for group in trial.groups]
    changes = GroupChanges(engine, [*groups, *with_singles([*holders.values()])], mask, ids)
    controls = [control for trial in trials.values() for control in trial.controls]
    of_controls = GroupChanges(
        engine, controls, mask, ids[: max(len(ids) // 2, _FEWEST_FOR_CONTROLS)]
    )
    baseline = float(engine.measure([()], "Baseline", ids)[0, 0, engine.masks.index(mask)].baseline)

    by_role = {}
    for role, heads in holders.items():
        cover = changes.cover(heads, least_real_damage(swept.ablation))
        singles = dict(zip(heads, cover.singles, strict=True))
        joint = trials[role].result(changes.damage, of_controls.damage, singles, baseline)
        by_role[role] = RoleEvidence(probe="dup", joint=joint, mode=engine.mode, cover=cover)
    return by_role
