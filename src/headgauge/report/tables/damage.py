"""Builds the tables on what removing heads costs, and on what the intact model answers."""

from headgauge.heads import Head, parse_head
from headgauge.report.tables.table import ReportTable, gap_row, interval_cells
from headgauge.report.words import decimals, last_characters, number, percent, quoted, short_list
from headgauge.results.ablation import Ablation, by_work
from headgauge.results.columns import HeadColumn, columns, work_column
from headgauge.results.layers import value_of
from headgauge.results.results import Sections

_N_HEADS_AT_EACH_END = 5
_MOST_PROMPTS = 500


def working_heads(results: Sections) -> ReportTable | None:
    """Lists the heads at both ends of the ranking by work, beside what zeroing each costs."""
    ablation, column = results.ablation, work_column(results)
    if not ablation or not ablation.beyond_mean or not column:
        return None
    title = "Most and least work, with the mean in a head's place"
    return _ranking(results, by_work(ablation), column, title, beside={"Zeroed": ablation})


def ranked_heads(results: Sections) -> ReportTable | None:
    """Lists the damage of the heads at both ends of the ranking, or after a race the top ones."""
    ablation = results.ablation
    if not ablation or not ablation.ranking:
        return None
    column = next(column for column in columns(results) if column.key == "delta")
    title = "Most damaging heads" if ablation.raced_top else "Most and least damaging heads"
    if not ablation.beyond_mean:
        return _ranking(results, ablation, column, title, beside={})
    beside = {"Work": by_work(ablation)}
    return _ranking(results, ablation, column, f"{title}, when zeroed", beside=beside)


def _ranking(
    results: Sections,
    ablation: Ablation,
    column: HeadColumn,
    title: str,
    *,
    beside: dict[str, Ablation],
) -> ReportTable:
    """Lists the heads of `ablation`, which `column` shows, with their damage in others `beside`."""
    example_counts = {"Examples": ablation.n}
    if ablation.n_exact:
        example_counts["Exact"] = ablation.n_exact
    rows = []
    for name in _heads_to_list(ablation):
        head = parse_head(results.layers, name)
        other_cells = [_damage_cells(other, head)[0] for other in beside.values()]
        count_cells = [f"{value_of(counts, head):.0f}" for counts in example_counts.values()]
        remarks = []
        if name in (ablation.tied or ()):
            remarks.append("tied")
        if column.within_noise(head):
            remarks.append("within noise")
        cells = (*_damage_cells(ablation, head), *other_cells, *count_cells)
        rows.append((name, *cells, ", ".join(remarks)))
    header = ("Head", column.title, "95% low", "95% high", *beside, *example_counts, "")
    n_left_out = len(ablation.ranking) - len(rows)
    if n_left_out:
        rows.insert(
            len(rows) if ablation.raced_top else _N_HEADS_AT_EACH_END,
            gap_row(n_left_out, len(header)),
        )
    return ReportTable(title, header, rows, ranked_by=column.key)


def _damage_cells(ablation: Ablation, head: Head) -> list[str]:
    tables = ablation.delta, ablation.low, ablation.high
    return interval_cells(*(value_of(table, head) for table in tables))


def _heads_to_list(ablation: Ablation) -> list[str]:
    n_leading = max(ablation.raced_top or 0, _N_HEADS_AT_EACH_END)
    leading, others = ablation.ranking[:n_leading], ablation.ranking[n_leading:]
    if not ablation.raced_top:
        return [*leading, *others[-_N_HEADS_AT_EACH_END:]]
    # A race measures the least damaging heads too roughly to order them.
    tied = [name for name in others if name in (ablation.tied or ())]
    return [*leading, *tied[:_N_HEADS_AT_EACH_END]]


def group_and_controls(results: Sections) -> ReportTable | None:
    """Lists the damage of the user's group of heads, and of each random group."""
    joint = results.ablation.joint if results.ablation else None
    if not joint or not joint.control_heads:
        return None
    places = decimals(joint.low, joint.high)
    rows = [("yours", short_list(joint.heads, 8), number(joint.delta, places, signed=True))]
    for heads, delta in zip(joint.control_heads, joint.controls, strict=True):
        rows.append(("random", short_list(heads, 8), number(delta, places, signed=True)))
    header = ("Group", "Heads kept" if joint.keep_only else "Heads removed", "Damage")
    return ReportTable("The group beside random groups", header, rows)


def intact_answers(results: Sections) -> ReportTable:
    """Lists each prompt with its answer, beside the token that the intact model prefers."""
    prompts = results.prompts or ()
    rows = [
        (
            last_characters(row.prompt, 80),
            quoted(row.answer),
            quoted(row.top_token),
            f"{row.answer_rank:,}",
            percent(row.answer_probability, 1),
        )
        for row in prompts[:_MOST_PROMPTS]
    ]
    title = "What the intact model answers"
    if len(rows) < len(prompts):
        title += f", on the first {len(rows)} rows"
    header = ("Prompt", "Answer", "Top token", "Answer's rank", "Answer's probability")
    return ReportTable(title, header, rows)
