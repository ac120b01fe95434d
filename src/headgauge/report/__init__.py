"""Results drawn for the terminal, the browser and papers. Nothing here imports torch."""

from headgauge.report.figures import figure, save_figures
from headgauge.report.findings import findings
from headgauge.report.page import html, notebook

__all__ = ["figure", "findings", "html", "notebook", "save_figures"]
