"""The small tables that the terminal and the page both show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headgauge.errors import some
from headgauge.heads import Head, head_name, parse_heads
from headgauge.report.topics.pruning import figure_rows, figures_title, kept_rows
from headgauge.report.words import count, decimals, number, percent, quoted
from headgauge.results.columns import HeadColumn, columns
from headgauge.results.layers import measured
from headgauge.results.probes import PATTERN_TITLES
from headgauge.results.results import Sections

_MOST_PROMPTS = 500


@dataclass(frozen=True)
class Table:
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def tables(results: Sections) -> dict[str, Table]:
    makers = heads, groups, overlap, alike, composition, gauge, probes, roles, links
    later = backups, edges, direct, curve, prompts, steps, pruning, blocks, moved
    found = {make.__name__: make(results) for make in (*makers, *later)}
    return {name: table for name, table in found.items() if table and table.rows}


def _with_interval(value: float | None, low: float | None, high: float | None) -> list[str]:
    return [number(one, decimals(low, high), signed=True) for one in (value, low, high)]


def heads(results: Sections) -> Table | None:
    if not (ablation := results.ablation):
        return None
    damage = next((column for column in columns(results) if column.key == "delta"), None)
    every, tied = ablation.ranking, ablation.tied or ()
    names = every[:5] + every[5:][-5:]
    if ablation.raced_top:
        shown = max(ablation.raced_top, 5)
        names = every[:shown] + tuple(name for name in every[shown:] if name in tied)[:5]
    rows, counts = [], {"Examples": ablation.n}
    counts |= {"Exact": ablation.n_exact} if ablation.n_exact else {}
    for name in names:
        i, h = head = parse_heads(results.layers, name)[0]
        values = _with_interval(*(v[i][h] for v in (ablation.delta, ablation.low, ablation.high)))
        marks = {"tied": name in tied, "within noise": damage and damage.within_noise(head)}
        remark = ", ".join(mark for mark, holds in marks.items() if holds)
        rows.append((name, *values, *(f"{n[i][h]:.0f}" for n in counts.values()), remark))
    title = "Most damaging heads" if ablation.raced_top else "Most and least damaging heads"
    return Table(title, ("Head", "Damage", "95% low", "95% high", *counts, ""), rows)


def groups(results: Sections) -> Table | None:
    if not (joint := results.ablation and results.ablation.joint) or not joint.control_heads:
        return None
    controls = zip(joint.control_heads, joint.controls, strict=True)
    listed = [("yours", joint.heads, joint.delta), *(("random", *each) for each in controls)]
    places = decimals(joint.low, joint.high)
    rows = [
        (kind, some(names, 8), number(delta, places, signed=True)) for kind, names, delta in listed
    ]
    header = ("Group", "Heads kept" if joint.keep_only else "Heads removed", "Damage")
    return Table("The group beside random groups", header, rows)


def overlap(results: Sections) -> Table | None:
    if not (geometry := results.geometry):
        return None
    rows = [
        (
            layer.name,
            *(f"{value:.3f}" for value in (chance, s.mean_overlap, s.max_overlap)),
            *(f"{value:.1f}" for value in (s.mean_rank, s.min_rank)),
            s.verdict,
        )
        for layer, chance, s in zip(
            results.layers, geometry.overlap_baseline, geometry.summary, strict=True
        )
    ]
    header = ("Layer", "Chance", "Mean", "Largest", "Mean rank", "Least", "Verdict")
    gauged = " (the rank moves with the gauge)" * ("value" not in geometry.survives["value_rank"])
    cleaned = [tuple("n/a" if cell == "nan" else cell for cell in row) for row in rows]
    return Table(f"Value overlap, and rank of W_V{gauged}", header, cleaned)


def alike(results: Sections) -> Table | None:
    pairs = results.geometry.alike_pairs[:5] if results.geometry else ()
    rows = [(pair.a, pair.b, f"{pair.reads:.3f}", f"{pair.writes:.3f}") for pair in pairs]
    return Table("Most alike OV signatures, by |cos|", ("Head", "Head", "Reads", "Writes"), rows)


def composition(results: Sections) -> Table | None:
    if not results.geometry or not (found := results.geometry.composition):
        return None
    rows = []
    for role in "qkv":
        scores = np.nan_to_num(getattr(found, role))
        for at in np.argsort(-scores, axis=None)[:3]:
            a, b = divmod(int(at), len(scores))
            if score := scores[a, b]:
                ratio = f"{score / found.chance:.1f}"
                rows.append((found.heads[a], found.heads[b], role.upper(), f"{score:.3f}", ratio))
    return Table("Strongest composition", ("From", "To", "Into", "Score", "× chance"), rows)


def gauge(results: Sections) -> Table | None:
    rows = [
        (
            flip.kind,
            "" if math.isnan(flip.strength) else f"{flip.strength:.2f}",
            f"{flip.output_error:.0e}",
            f"{flip.direction_drift:.2f}",
            f"{flip.circuit_drift:.1g}",
            percent(flip.pair_changed),
            percent(flip.top_overlap),
        )
        for flip in (results.gauge.sweep if results.gauge else ())
    ]
    header = (
        "Gauge",
        "Strength",
        "Output error",
        "W_O drift",
        "Circuit drift",
        "New pair",
        "Set kept",
    )
    return Table("The flip experiment", header, rows)


def probes(results: Sections) -> Table | None:
    rows: list[tuple[str, ...]] = []
    for name, probe in (results.probes or {}).items():
        if not probe.n_scored:
            rows.append((name, "no samples", "0", "", "", ""))
        for place, head in enumerate(probe.top(3)):
            i, h = parse_heads(results.layers, head)[0]
            first = (
                (name, number(probe.baseline), f"{probe.n_scored:,}") if not place else ("",) * 3
            )
            places = decimals(probe.low[i][h], probe.high[i][h])
            values = (
                number(v[i][h], places, signed=True) for v in (probe.delta, probe.selectivity)
            )
            rows.append((*first, head, *values))
    header = ("Probe", "Baseline", "Scored", "Head", "Damage", "Selectivity")
    return Table("The three most damaging heads of each probe", header, rows)


def roles(results: Sections) -> Table | None:
    rows, dup = [], (results.probes or {}).get("dup")
    for role, names in results.roles.items() if results.roles else ():
        evidence = (results.role_evidence or {}).get(role)
        scores = (results.patterns or {}).get(role)
        for place, name in enumerate(names[:5] if evidence and dup else ()):
            assert evidence and dup
            i, h = parse_heads(results.layers, name)[0]
            title = PATTERN_TITLES.get(role, "Induction candidate") * (not place)
            places = decimals(dup.low[i][h], dup.high[i][h])
            alone, back = (
                number(value, places, signed=True)
                for value in (dup.delta[i][h], evidence.joint.restored.get(name))
            )
            attention = f"{scores[i][h]:.2f}" if scores else "n/a"
            rows.append((title, name, attention, alone, back))
    header = ("Role", "Head", "Attention", "Removed alone", "Wins back when restored")
    return Table("Roles, with the evidence on dup", header, rows)


def correlations(results: Sections) -> list[tuple[HeadColumn, float, float, float]]:
    """Spearman's correlation of each weight measure with damage, and its 95% interval."""
    from scipy.stats import rankdata

    damage, found = measured(results.ablation.delta) if results.ablation else {}, []
    for column in columns(results):
        values = measured(column.values)
        shared: list[Head] = [head for head in values if head in damage]
        sides = [[known[head] for head in shared] for known in (values, damage)]
        if column.from_weights and len(shared) > 5 and all(np.ptp(side) > 1e-12 for side in sides):
            rho = float(np.clip(np.corrcoef([*map(rankdata, sides)])[0, 1], -0.9999, 0.9999))
            reach = 1.96 * math.sqrt(1.06 / (len(shared) - 3))
            low, high = (math.tanh(math.atanh(rho) + d) for d in (-reach, reach))
            found.append((column, rho, low, high))
    return sorted(found, key=lambda item: -abs(item[1]))


def links(results: Sections) -> Table | None:
    rows = [
        (column.title, f"{rho:+.2f}", f"{low:+.2f} to {high:+.2f}", ", ".join(column.moved_by))
        for column, rho, low, high in correlations(results)
    ]
    header = ("Measure", "Rank correlation", "95% interval", "Moved by gauge")
    return Table("Weight measures against measured damage", header, rows)


def backups(results: Sections) -> Table | None:
    rows = [
        (
            some(one.heads, 5),
            *(number(value, 2) for value in (one.attention, one.output)),
            *(number(v, decimals(one.low, one.high)) for v in (one.delta, one.sum_of_singles)),
            "yes" if one.backs_up else "not clearly",
        )
        for one in (results.redundancy.groups if results.redundancy else ())
    ]
    header = ("Heads", "Attention", "Output", "Together", "Singly", "Back up")
    return Table("Heads that attend alike, removed together and singly", header, rows)


def edges(results: Sections) -> Table | None:
    rows = [
        (
            edge.source,
            edge.target,
            edge.input or "",
            number(edge.estimate, signed=True),
            *_with_interval(edge.delta, edge.low, edge.high),
        )
        for edge in (results.circuit.edges[:20] if results.circuit else ())
    ]
    header = ("From", "To", "Into", "Estimate", "Exact", "95% low", "95% high")
    return Table("The best-ranked edges", header, rows)


def direct(results: Sections) -> Table | None:
    if not (circuit := results.circuit) or not circuit.direct:
        return None
    shares = {head_name(results.layers, h): own for h, own in measured(circuit.direct).items()}
    shares |= circuit.direct_other or {}
    largest = sorted(shares, key=lambda name: -abs(shares[name]))[:10]
    rest = {"all others": sum(shares.values()) - sum(shares[name] for name in largest)}
    shown = {name: shares[name] for name in largest} | rest | {"sum": sum(shares.values())}
    rows = [(name, number(share, 3, signed=True)) for name, share in shown.items()]
    return Table("Direct shares of the logit difference", ("Part", "Share"), rows)


def curve(results: Sections) -> Table | None:
    rows = [
        (f"{point.n_edges:,}", *map(percent, (point.recovered, point.low, point.high)))
        for point in (results.circuit.faithfulness if results.circuit else ())
    ]
    return Table("Faithfulness", ("Edges kept", "Recovered", "95% low", "95% high"), rows)


def prompts(results: Sections) -> Table | None:
    rows = [
        (
            "…" * (len(row.prompt) > 80) + row.prompt[-80:],
            *map(quoted, (row.answer, row.top_token)),
            f"{row.answer_rank:,}",
            percent(row.answer_probability, 1),
        )
        for row in (results.prompts or ())[:_MOST_PROMPTS]
    ]
    title = "What the intact model answers"
    title += f", on the first {len(rows)} rows" * (len(rows) < len(results.prompts or ()))
    return Table(title, ("Prompt", "Answer", "Top token", "Answer's rank", "Its probability"), rows)


def steps(results: Sections) -> Table | None:
    if not (series := results.series):
        return None
    courses = {"Metric": series.baseline} | {
        f"On {k}": v for k, v in series.probe_baselines.items()
    }
    courses = dict([*courses.items()][:4])
    rows = [
        (
            f"{step:,}",
            *(number(own[at]) for own in courses.values()),
            some(roles.get("induction", ()), 3),
        )
        for at, (step, roles) in enumerate(zip(series.steps, series.roles, strict=True))
    ]
    return Table("The intact model at each step", ("Step", *courses, "Induction heads"), rows)


def pruning(results: Sections) -> Table | None:
    if not (found := results.pruning):
        return None
    return Table(
        figures_title(found), ("", "Before", "After"), figure_rows(found, results.run.task)
    )


def blocks(results: Sections) -> Table | None:
    if not results.pruning:
        return None
    header, *rows = kept_rows(results.pruning, results.layers)
    return Table("What each block keeps", header, rows)


def moved(results: Sections) -> Table | None:
    if not (found := results.comparison) or found.equivalent:
        return None
    if found.matched_by == "behaviour":
        best = sorted(found.matches, key=lambda match: -(match.likeness or 0))[:20]
        alike = [(m.a, m.b, number(m.likeness, 2), number(m.similarity, 3)) for m in best]
        return Table("Most alike in attention", ("In A", "In B", "Likeness", "OV cosine"), alike)
    ordered = sorted(found.matches, key=lambda match: -match.ov_distance)
    rows = [
        (m.a, m.b, *(number(v) for v in (m.similarity, m.ov_distance, m.qk_distance)))
        for m in ordered[:5] + ordered[5:][-3:]
    ]
    title = f"Moved most and least, of {count(len(ordered), 'matched head')}"
    return Table(title, ("In A", "In B", "OV cosine", "OV distance", "QK distance"), rows)
