"""Builds the tables that compare a model before and after pruning."""

from collections.abc import Sequence

from headgauge.heads import Layer
from headgauge.report.pruning_figures import (
    UnitCount,
    block_counts,
    evaluation_metric_name,
    task_figures,
)
from headgauge.report.tables.table import ReportTable
from headgauge.report.words import byte_size, capitalised, number, task_named
from headgauge.results.pruning import ModelFigures, Pruning
from headgauge.results.results import Sections
from headgauge.tasks import Task


def figures_of_results(results: Sections) -> ReportTable | None:
    """Returns `figures_table` for the results of a pruning run, and None for any other."""
    if not results.pruning:
        return None
    return figures_table(results.pruning, task_named(results.run.task))


def blocks_of_results(results: Sections) -> ReportTable | None:
    """Returns `blocks_table` for the results of a pruning run, and None for any other."""
    return blocks_table(results.pruning, results.layers) if results.pruning else None


def figures_table(pruning: Pruning, task: Task) -> ReportTable:
    """Lists quality, size and speed before and after, with the task's own figures first."""
    before, after = pruning.before, pruning.after
    cells = {
        capitalised(figure.name): (figure.before, figure.after)
        for figure in task_figures(pruning, task)
    }
    if pruning.measured:  # The metric may be one of the task's own figures already.
        metric = capitalised(evaluation_metric_name(pruning, task))
        cells.setdefault(metric, (number(before.loss), number(after.loss)))
    cells["Heads"] = (f"{before.heads:,}", f"{after.heads:,}")
    if before.neurons:
        cells["MLP neurons"] = (f"{before.neurons:,}", f"{after.neurons or 0:,}")
    cells["Parameters"] = (f"{before.parameters:,}", f"{after.parameters:,}")
    cells["Weights on disk"] = (byte_size(before.file_bytes), byte_size(after.file_bytes))
    if before.kv_cache_bytes_per_token:
        cells["Cache per token"] = (
            byte_size(before.kv_cache_bytes_per_token),
            byte_size(after.kv_cache_bytes_per_token),
        )
    if pruning.measured:
        cells["Latency"] = (_latency(before), _latency(after))
    if before.latency_low:
        cells["Middle half of timings"] = (_latency_quartiles(before), _latency_quartiles(after))

    title = "Sizes; nothing was measured on data"
    if pruning.measured:
        title = f"Measured on {pruning.evaluation}"
    rows = [(name, *before_and_after) for name, before_and_after in cells.items()]
    return ReportTable(title, ("", "Before", "After"), rows)


def _latency(model: ModelFigures) -> str:
    return f"{model.latency_seconds * 1000:,.1f} ms"


def _latency_quartiles(model: ModelFigures) -> str:
    if model.latency_low is None or model.latency_high is None:
        return "n/a"
    return f"{model.latency_low * 1000:,.1f} to {model.latency_high * 1000:,.1f} ms"


def blocks_table(pruning: Pruning, layers: Sequence[Layer]) -> ReportTable:
    """Lists the heads that each block keeps, and its neurons if any could be removed."""
    title = "What each block keeps"
    blocks = block_counts(pruning, layers)
    if not pruning.blocks:
        head_rows = [(block.name, _kept(block.heads)) for block in blocks]
        return ReportTable(title, ("Block", "Heads"), head_rows)
    rows = [(block.name, _kept(block.heads), _kept(block.neurons)) for block in blocks]
    return ReportTable(title, ("Block", "Heads", "MLP neurons"), rows)


def _kept(units: UnitCount | None) -> str:
    return f"{units.n_kept:,} of {units.n_before:,}" if units else ""
