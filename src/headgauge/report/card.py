"""Writes the model card, which is the README.md of a new model's folder."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from headgauge.heads import Layer
from headgauge.progress import printable
from headgauge.report.tables.pruning import blocks_table, figures_table, runtimes_table
from headgauge.report.tables.table import ReportTable
from headgauge.report.topics.pruning import sentences, warnings
from headgauge.report.words import task_named
from headgauge.results.pruning import Pruning
from headgauge.version import __version__

Censor = Callable[[str], str]  # Takes the names of the user's files out of a text.


def pruning_card(
    task_name: str,
    layers: Sequence[Layer],
    pruning: Pruning,
    notes: Sequence[str],
    source: str,
    censor: Censor,
) -> str:
    """Returns the card of a pruned model. `layers` are those of the model `source`."""
    task = task_named(task_name)
    is_trained = pruning.distillation and pruning.distillation.best_step
    training = "and trained towards the source's outputs" if is_trained else "with no training"
    paragraphs = [
        *_opening(f"Pruned from {source}", training),
        *_findings(warnings(pruning, task), sentences(pruning, task), notes, censor),
        *_loading(pruning.load_lines, censor),
    ]
    figures = figures_table(pruning, task)
    paragraphs += ["## Figures", f"{_escaped(censor(figures.title))}.", _markdown_table(figures)]
    if runtimes := runtimes_table(pruning, task):
        paragraphs += [f"## {runtimes.title}", _markdown_table(runtimes)]
    blocks = blocks_table(pruning, layers)
    paragraphs += [f"## {blocks.title}", _markdown_table(blocks)]
    if pruning.removed:
        paragraphs.append(f"These heads were removed: {_escaped(', '.join(pruning.removed))}.")
    return "\n\n".join(paragraphs) + "\n"


def baking_card(
    findings: Sequence[str],
    doubts: Sequence[str],
    notes: Sequence[str],
    load_lines: Sequence[str],
    source: str,
    censor: Censor,
) -> str:
    """Returns the card of a model into which edits of heads were built."""
    paragraphs = [
        *_opening(f"Edited from {source}", "with no training"),
        *_findings(doubts, findings, notes, censor),
        *_loading(load_lines, censor),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _opening(title: str, training: str) -> Iterator[str]:
    yield f"# {_escaped(title)}"
    yield (
        f"Made by headgauge {__version__}, {training}. The licence and the limits of the "
        "source model apply to this one too."
    )


def _findings(
    doubts: Iterable[str], findings: Iterable[str], notes: Sequence[str], censor: Censor
) -> Iterator[str]:
    def listed(items: Iterable[str]) -> str:
        return "\n".join(f"- {_escaped(censor(item))}" for item in items)

    for doubt in doubts:
        yield f"**Beware.** {_escaped(censor(doubt))}"
    yield listed(findings)
    if notes:
        yield "## Notes on the run"
        yield listed(notes)


def _loading(load_lines: Sequence[str], censor: Censor) -> Iterator[str]:
    if load_lines:
        yield "## Loading it"
        yield _code_block("\n".join(map(censor, load_lines)))


def _escaped(text: str) -> str:
    """Returns `text` on one line, and with nothing that Markdown would take for markup."""
    one_line = printable(" ".join(text.split()))
    return re.sub(r"[\\`*_\[\]<>|&~#$]", r"\\\g<0>", one_line)


def _code_block(code: str) -> str:
    """Fences `code` with more backticks than any run in it has, so that it cannot end the block."""
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}python\n{code}\n{fence}"


def _markdown_table(table: ReportTable) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escaped, cells))} |"

    alignments = "|---|" + "--:|" * (len(table.header) - 1)
    return "\n".join([line(table.header), alignments, *map(line, table.rows)])
