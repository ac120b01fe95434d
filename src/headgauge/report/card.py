"""Writes the model card, which is the README.md of a pruned model's folder."""

import re
from collections.abc import Callable, Iterable, Sequence

from headgauge.heads import Layer
from headgauge.progress import printable
from headgauge.report.tables.pruning import blocks_table, figures_table, runtimes_table
from headgauge.report.tables.table import ReportTable
from headgauge.report.topics.pruning import sentences, warnings
from headgauge.report.words import task_named
from headgauge.results.pruning import Pruning
from headgauge.version import __version__


def model_card(
    source: str,
    task_name: str,
    layers: Sequence[Layer],
    pruning: Pruning,
    notes: Sequence[str] = (),
    censor: Callable[[str], str] = str,
) -> str:
    """Returns the card as Markdown. `layers` are those of the model `source`, before pruning.

    All that may name the user's files goes through `censor`.
    """
    task = task_named(task_name)

    def listed(items: Iterable[str]) -> str:
        return "\n".join(f"- {_escaped(censor(item))}" for item in items)

    is_trained = pruning.distillation and pruning.distillation.best_step
    training = "and trained towards the source's outputs" if is_trained else "with no training"
    paragraphs = [
        f"# Pruned from {_escaped(source)}",
        f"Made by headgauge {__version__}, {training}. The licence and the limits of the "
        "source model apply to this one too.",
        *(f"**Beware.** {_escaped(censor(warning))}" for warning in warnings(pruning, task)),
        listed(sentences(pruning, task)),
    ]
    if notes:
        paragraphs += ["## Notes on the run", listed(notes)]
    if pruning.load_lines:
        paragraphs += ["## Loading it", _code_block("\n".join(map(censor, pruning.load_lines)))]
    figures = figures_table(pruning, task)
    paragraphs += ["## Figures", f"{_escaped(censor(figures.title))}.", _markdown_table(figures)]
    if runtimes := runtimes_table(pruning, task):
        paragraphs += [f"## {runtimes.title}", _markdown_table(runtimes)]
    blocks = blocks_table(pruning, layers)
    paragraphs += [f"## {blocks.title}", _markdown_table(blocks)]
    if pruning.removed:
        paragraphs.append(f"These heads were removed: {_escaped(', '.join(pruning.removed))}.")
    return "\n\n".join(paragraphs) + "\n"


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
