"""Builds the tables on probes, roles and backups, and on their course in training."""

from headgauge.heads import parse_head
from headgauge.report.tables.table import ReportTable
from headgauge.report.topics.backups import backup_mode
from headgauge.report.topics.jobs import ROLE_WORDS, evidence_mode
from headgauge.report.words import capitalised, decimals, from_to, number, removing, short_list
from headgauge.results.ablation import Joint
from headgauge.results.layers import value_of
from headgauge.results.probes import PATTERN_TITLES
from headgauge.results.results import Sections

_N_HEADS_PER_ROLE = 5
_N_PROBES_PER_STEP = 3  # More columns would not fit a terminal.


def leading_heads_by_probe(results: Sections) -> ReportTable:
    """Lists the three most damaging heads of each probe. Only a probe's first row names it."""
    probes = results.probes or {}
    header = ["Probe", "Baseline", "Scored", "Head", "Damage", "Selectivity"]
    if any(probe.beyond_mean for probe in probes.values()):
        header.append("Work")
    rows: list[tuple[str, ...]] = []
    for probe_name, probe in probes.items():
        if not probe.n_scored:
            rows.append((probe_name, "no samples", "0", *[""] * (len(header) - 3)))
        for rank, name in enumerate(probe.top(3)):
            cells = ["", "", "", name]
            if rank == 0:
                cells = [probe_name, number(probe.baseline), f"{probe.n_scored:,}", name]
            head = parse_head(results.layers, name)
            places = decimals(value_of(probe.low, head), value_of(probe.high, head))
            amounts = [probe.delta, probe.selectivity]
            if probe.beyond_mean:
                amounts.append(probe.beyond_mean.delta)
            cells += [number(value_of(table, head), places, signed=True) for table in amounts]
            rows.append(tuple(cells))
    return ReportTable("The three most damaging heads of each probe", tuple(header), rows)


def jobs_at_a_glance(results: Sections) -> ReportTable | None:
    """Lists each role with its heads, and what losing them all costs beside random heads."""
    if not results.roles:
        return None
    rows = []
    for role, words in ROLE_WORDS.items():
        names = results.roles[role]
        evidence = (results.role_evidence or {}).get(role)
        if names:
            costs = _costs_of_a_role(evidence.joint) if evidence else ()
            looks_at = capitalised(words.looks_at or "not known")
            rows.append((capitalised(words.noun), short_list(names, 4), looks_at, *costs))
    header: tuple[str, ...] = ("Role", "Heads", "Looks at")
    title = "Heads with a role"
    if results.role_evidence:
        mode = evidence_mode(results, next(iter(results.role_evidence.values())))
        header += ("Damage together", "Random heads")
        title += f", and the damage of {removing('them', mode, 2)} on repeated tokens"
    return ReportTable(title, header, rows)


def _costs_of_a_role(joint: Joint) -> tuple[str, str]:
    places = decimals(joint.low, joint.high)
    delta, low, high = (number(amount, places) for amount in (joint.delta, joint.low, joint.high))
    controls = "n/a"
    if joint.controls:
        controls = from_to(number(min(joint.controls), places), number(max(joint.controls), places))
    return f"{delta} ({low} to {high})", controls


def roles_with_evidence(results: Sections) -> ReportTable | None:
    """Lists each role's strongest heads, with what removing and restoring each does on `dup`."""
    dup = (results.probes or {}).get("dup")
    if not results.roles or not dup or not results.role_evidence:
        return None
    rows = []
    for role, names in results.roles.items():
        evidence = results.role_evidence.get(role)
        if not evidence:
            continue
        scores = (results.patterns or {}).get(role)
        for rank, name in enumerate(names[:_N_HEADS_PER_ROLE]):
            head = parse_head(results.layers, name)
            title = PATTERN_TITLES.get(role, "Induction candidate") if rank == 0 else ""
            attention = f"{value_of(scores, head):.2f}" if scores else "n/a"
            places = decimals(value_of(dup.low, head), value_of(dup.high, head))
            alone = evidence.cover.singles[rank] if evidence.cover else value_of(dup.delta, head)
            damage = number(alone, places, signed=True)
            won_back = number(evidence.joint.restored.get(name), places, signed=True)
            rows.append((title, name, attention, damage, won_back))
    header = ("Role", "Head", "Attention", "Removed alone", "Wins back when restored")
    mode = evidence_mode(results, next(iter(results.role_evidence.values())))
    title = f"Roles, with the damage of {removing('heads', mode, 2)} on repeated tokens"
    return ReportTable(title, header, rows)


def backup_groups(results: Sections) -> ReportTable | None:
    """Lists the groups of heads that attend alike, and whether they back each other up."""
    if not results.redundancy:
        return None
    mode = backup_mode(results)
    rows = []
    for group in results.redundancy.groups:
        verdict = "yes" if group.backs_up else "not clearly"
        places = decimals(group.low, group.high)
        rows.append(
            (
                short_list(group.heads, 5),
                number(group.attention, 2),
                number(group.output, 2),
                number(group.delta, places),
                number(group.sum_of_singles, places),
                "not measured" if mode == "zero" else verdict,
            )
        )
    header = ("Heads", "Attention", "Output", "Together", "Singly", "Back up")
    title = f"The heads that attend most alike, and the damage of {removing('them', mode, 2)}"
    return ReportTable(title, header, rows)


def training_steps(results: Sections) -> ReportTable | None:
    """Lists the intact model's metrics and its induction heads at each step of training."""
    series = results.series
    if not series:
        return None
    metrics = {"Metric": series.baseline}
    for name in list(series.probe_baselines)[:_N_PROBES_PER_STEP]:
        metrics[f"On {name}"] = series.probe_baselines[name]
    rows = []
    for index, step in enumerate(series.steps):
        metric_cells = [number(by_step[index]) for by_step in metrics.values()]
        induction_heads = series.roles[index].get("induction", ())
        rows.append((f"{step:,}", *metric_cells, short_list(induction_heads, 3)))
    return ReportTable("The intact model at each step", ("Step", *metrics, "Induction heads"), rows)
