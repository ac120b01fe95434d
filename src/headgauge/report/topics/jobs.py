"""Writes the findings on which head does which job."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from headgauge.heads import parse_head
from headgauge.report.topics.constants import constant_part
from headgauge.report.topics.damage import gradient_remark, standing
from headgauge.report.topics.groups import group_comparisons
from headgauge.report.words import (
    Detail,
    an_interval,
    capitalised,
    count,
    listed,
    measurement,
    metric_name,
    number,
    percent,
    quoted,
    removing,
    task_named,
)
from headgauge.results.ablation import rounding_error
from headgauge.results.layers import measured, value_of
from headgauge.results.probes import Probe, RoleEvidence
from headgauge.results.results import Sections

_BUILT_IN_PROBES = ("dup", "control", "lookup", "count")


@dataclass(frozen=True)
class RoleWords:
    """Holds what a head with one role is called, and where such a head looks."""

    article: str
    noun: str
    looks_at: str | None  # None for a role that does not rest on attention.
    needs_a_repeat: bool = False  # Whether it has a place to look at only where a token repeats.

    def title(self, n_heads: int, *, partly: bool = False) -> str:
        """Returns "an induction head", "partly formed induction heads" and the like."""
        if partly:
            return f"a partly formed {self.noun}" if n_heads == 1 else f"partly formed {self.noun}s"
        return f"{self.article} {self.noun}" if n_heads == 1 else f"{self.noun}s"

    def habit(self, n_heads: int) -> str:
        """Returns what such heads do, as the rest of a sentence after its subject."""
        if self.looks_at:
            where = ", if there is one" if self.needs_a_repeat else ""
            return f"{'looks' if n_heads == 1 else 'look'} mostly at {self.looks_at}{where}"
        return f"{'matters' if n_heads == 1 else 'matter'} more for repeats than for other data"


ROLE_WORDS = {
    "induction": RoleWords(
        "an", "induction head", "what followed an earlier copy of the present token", True
    ),
    "previous_token": RoleWords("a", "previous-token head", "the token just before"),
    "duplicate_token": RoleWords(
        "a", "duplicate-token head", "an earlier copy of the present token", True
    ),
    "induction_candidates": RoleWords("an", "induction candidate", None),
}


def role_sentences(results: Sections) -> Iterator[str]:
    """Names the heads that have each role, wholly or in part, with the evidence of ablation."""
    roles = results.roles
    if not roles:
        return
    if not roles.induction and not roles.induction_candidates:
        yield _no_induction_head(results)
    for role, words in ROLE_WORDS.items():
        names = roles[role]
        if names:
            yield _role_holders(names, words)
            evidence = (results.role_evidence or {}).get(role)
            if evidence:
                sentence = _role_evidence(evidence, evidence_mode(results, evidence), words)
                yield Detail(sentence) if results.run.command == "audit" else sentence
        for sentence in _partly_formed(results, role):
            yield Detail(sentence) if names else sentence
    if roles.sink:
        verb = "looks" if len(roles.sink) == 1 else "look"
        yield Detail(
            f"{count(len(roles.sink), 'head')} {verb} mostly at the first position, where a "
            "head tends to rest while it has nothing to fetch."
        )


def _no_induction_head(results: Sections) -> str:
    if not results.patterns:
        dup = (results.probes or {}).get("dup")
        if not dup or not measured(dup.selectivity):
            return (
                "The repeats were compared with no other data, so induction heads, which continue "
                "repeats, cannot be detected."
            )
        return (
            "No head was found whose work matters much more for repeats than for other data, so "
            "none is a candidate for an induction head, which continues repeats."
        )
    scores = measured(results.patterns["induction"]).values()
    if not scores:
        return (
            "This data has no repeat to continue, so induction heads, which continue repeats, "
            "cannot be detected."
        )
    return (
        "No head is an induction head. Such a head pays over half of its attention to "
        f"{ROLE_WORDS['induction'].looks_at}, and the closest here pays {percent(max(scores))}."
    )


def _role_holders(names: Sequence[str], words: RoleWords) -> str:
    verb, pronoun = ("is", "it") if len(names) == 1 else ("are", "they")
    return f"{listed(names)} {verb} {words.title(len(names))}: {pronoun} {words.habit(len(names))}."


def evidence_mode(results: Sections, evidence: RoleEvidence) -> str:
    """Returns how a role's heads were removed. Older results did so as on the probe."""
    assert results.probes
    return evidence.mode or results.probes[evidence.probe].mode


def _role_evidence(evidence: RoleEvidence, mode: str, words: RoleWords) -> str:
    """Says what removing all heads of a role costs on repeated tokens."""
    joint = evidence.joint
    heads = f"the {words.noun}" if len(joint.heads) == 1 else f"the {words.noun}s"
    action = capitalised(removing(heads, mode, len(joint.heads)))
    noise_floor = evidence.cover.noise_floor if evidence.cover else 0
    if not (joint.low > 0 and joint.delta > noise_floor):
        return (
            f"{action} does no clear damage on repeated tokens (the change has "
            f"{an_interval(joint.low, joint.high)})."
        )
    text = (
        f"{action} costs {measurement(joint.delta, joint.low, joint.high)} on repeated tokens. "
        f"{group_comparisons(joint)}"
    )
    if mode == "zero":
        text += " Zeroing also takes away constant output, so this may not be the role's effect."
    return text


def _partly_formed(results: Sections, role: str) -> Iterator[str]:
    grade = (results.role_grades or {}).get(role)
    if not grade or not grade.partly or not results.patterns:
        return
    words = ROLE_WORDS[role]
    best = parse_head(results.layers, grade.partly[0])
    score = measurement(
        value_of(results.patterns[role], best),
        value_of(grade.low, best),
        value_of(grade.high, best),
    )
    verb = "is" if len(grade.partly) == 1 else "are"
    yield (
        f"{listed(grade.partly, 4)} {verb} {words.title(len(grade.partly), partly=True)}. "
        f"{grade.partly[0]} pays {score} of its attention to {words.looks_at}, against "
        f"{grade.chance:.2f} for a head that attends evenly."
    )


def probe_sentences(results: Sections) -> Iterator[str]:
    """Names each probe's most damaging head. Roles, where known, speak for the built-in probes."""
    is_first = True
    for name, probe in (results.probes or {}).items():
        if not probe.n_scored:
            yield f"The probe {quoted(name)} has no samples to score."
        elif not probe.ranking:
            yield f"The probe {quoted(name)} gave no finite result for any head."
        elif not results.patterns or name not in _BUILT_IN_PROBES:
            definition = "A probe scores only chosen positions of its data. " if is_first else ""
            yield definition + _leading_head_of_probe(results, name, probe)
            is_first = False
        subject = f"The damages on the probe {quoted(name)}"
        for remark in gradient_remark(subject, probe.n_exact, probe.n_examples):
            is_quoted = not results.patterns or name not in _BUILT_IN_PROBES
            yield remark if is_quoted else Detail(remark)


def _leading_head_of_probe(results: Sections, name: str, probe: Probe) -> str:
    head = parse_head(results.layers, probe.ranking[0])
    cost = measurement(
        value_of(probe.delta, head), value_of(probe.low, head), value_of(probe.high, head)
    )
    metric = metric_name(probe.metric.name, task_named(results.run.task))
    text = (
        f"On the probe {quoted(name)}, where the intact {metric} is {number(probe.baseline)}, "
        f"{probe.ranking[0]} {standing(probe, head)}: {removing('it', probe.mode)} costs {cost}."
    )
    if probe.beyond_mean:
        text += f" {constant_part(probe, head, rounding_error(probe.baseline, probe.delta))}"
    return text
