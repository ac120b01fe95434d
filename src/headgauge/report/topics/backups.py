"""Writes the findings on which heads cover for one another.

Zeroing takes away constant outputs, whose loss adds up just as that of backups does. So only a mode
that keeps them can show a backup.
"""

from collections.abc import Iterator

from headgauge.report.topics.jobs import ROLE_WORDS, evidence_mode
from headgauge.report.words import Detail, count, decimals, listed, measurement, number, removing
from headgauge.results.probes import Backup, Cover
from headgauge.results.results import Sections

_LEAST_LIKENESS = 0.7  # Of heads that are said to attend alike.


def sentences(results: Sections) -> Iterator[str]:
    """Names the heads that back each other up, on repeated tokens and on the main data."""
    yield from _within_roles(results)
    if results.redundancy and results.redundancy.groups:
        yield from _on_main_data(results)


def backup_mode(results: Sections) -> str:
    """Returns how the groups of `redundancy` were removed. Older results did so as in the sweep."""
    assert results.redundancy
    return results.redundancy.mode or (results.ablation.mode if results.ablation else "zero")


def _within_roles(results: Sections) -> Iterator[str]:
    for role, evidence in (results.role_evidence or {}).items():
        cover, mode = evidence.cover, evidence_mode(results, evidence)
        if cover and cover.backs_up and mode != "zero":
            heads = f"the {count(len(cover.heads), ROLE_WORDS[role].noun)}"
            if len(cover.heads) > 2:  # The excess may be that of any two.
                heads = f"some of {heads}"
            yield f"On repeated tokens, {heads} back each other up: {_costs(cover, mode)}."


def _on_main_data(results: Sections) -> Iterator[str]:
    """Names the groups that cover for one another, or else the most alike group."""
    assert results.redundancy
    groups, mode = results.redundancy.groups, backup_mode(results)
    backups = [group for group in groups if group.backs_up and mode != "zero"]
    for rank, group in enumerate(backups):
        sentence = f"{_who_backs_up(group)}: {_costs(group, mode)}."
        yield sentence if rank == 0 else Detail(sentence)
    if backups:
        return
    verdict = "On the main data, no group that was tried clearly has heads that cover for others."
    if mode == "zero":
        verdict = "Heads were only zeroed, which cannot tell a backup from a constant output."
    closest = max(groups, key=lambda group: group.attention)
    yield (
        f"{verdict} {listed(closest.heads)} attend most alike (cosine {closest.attention:.2f}): "
        f"{_costs(closest, mode)}."
    )


def _who_backs_up(group: Backup) -> str:
    names = listed(group.heads)
    is_alike = group.attention >= _LEAST_LIKENESS
    if len(group.heads) == 2:
        return f"{names} {'attend alike and ' if is_alike else ''}back each other up"
    opening = f"{names} attend alike, and some of them" if is_alike else f"Some of {names}"
    return f"{opening} back each other up"


def _costs(group: Cover, mode: str) -> str:
    singly = number(group.sum_of_singles, decimals(group.low, group.high))
    together = "both" if len(group.heads) == 2 else "all"
    return (
        f"{removing(together, mode, len(group.heads))} costs "
        f"{measurement(group.delta, group.low, group.high)}, and one at a time {singly} in all"
    )
