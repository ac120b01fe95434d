"""The commands."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import headgauge
from headgauge.cli.flags import as_arguments, flags
from headgauge.cli.running import present, run
from headgauge.errors import HeadgaugeError
from headgauge.options import CompareOptions, ModelOptions, Options

app = typer.Typer(
    help="Audit the attention heads of any PyTorch transformer.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Option = typer.Option
_MODEL = "A hub name, a folder, timm:NAME, FILE.py:FACTORY or a model script. A .py file is run."
Model = Annotated[str, typer.Argument(help=_MODEL, metavar="MODEL")]
_PROBING = ("probes", "markers", "probe_batches")
_AUDITING = ("mode", "metric", "exact", *_PROBING, "skip_probe", "fold_norms")


def _version(asked: bool) -> None:
    if asked:
        print(headgauge.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_version)
    ] = False,
) -> None:
    pass


@app.command()
@flags("data", *_AUDITING, "draws", Options)
def audit(model: Model, **values: Any) -> None:
    """Weights, gauge, ablation and probes, in one report."""
    run("audit", "audit", model, values=values)


@app.command()
@flags("data", "fold_norms", "composition", Options)
def weights(model: Model, **values: Any) -> None:
    """Do the heads read and write different things?"""
    run("measure_weights", "weights", model, values=values)


@app.command()
@flags("data", "kind", "scale", "draws", "layers", "canonical", "save", "max_condition", Options)
def gauge(model: Model, **values: Any) -> None:
    """Which measures describe the function, and which only its weights?"""
    if not values["save"] and not values["canonical"]:
        return run("flip_gauge", "gauge", model, values=values)
    scale, *others = values["scale"] or [None]
    if others:
        raise HeadgaugeError("A model is rewritten at one --scale.")
    run("regauge", "gauge", model, values=values | {"scale": scale})


@app.command()
@flags("data", "mode", "metric", "heads", "together", "keep_only", "top", "exact", Options)
def ablate(model: Model, **values: Any) -> None:
    """What does losing each head cost?"""
    run("ablate", "ablate", model, values=values)


@app.command()
@flags(*_PROBING, "data", "mode", "exact", "ablation", Options)
def probe(model: Model, **values: Any) -> None:
    """Which head does which job?"""
    run("probe", "probe", model, values=values)


@app.command()
@flags("data", "prompt", "mode", "metric", "examples", Options)
def explain(
    model: Model,
    heads: Annotated[list[str], typer.Argument(help="Heads, such as L5H1.", metavar="HEAD...")],
    **values: Any,
) -> None:
    """Where does a head matter, and what does it do there?"""
    run("explain", "explain", model, ",".join(heads), values=values)


@app.command()
@flags("data", "eval_data", "metric", "edges", Options)
def trace(model: Model, **values: Any) -> None:
    """Which heads feed which, on one task?"""
    run("trace", "trace", model, values=values)


@app.command()
@flags(
    "fraction",
    "mlp_fraction",
    "speedup",
    "latency_shape",
    "max_increase",
    "heads",
    "method",
    "metric",
    "refit",
    "keep_shape",
    "stock",
    "onnx",
    "save",
    "data",
    "eval_data",
    Options,
)
def prune(model: Model, **values: Any) -> None:
    """Make a smaller model that behaves the same."""
    run("prune", "prune", model, values=values)


@app.command()
@flags("checkpoints", "revision", "data", *_AUDITING, CompareOptions)
def track(model: Model, **values: Any) -> None:
    """How do the heads change in the course of training? --revision may be repeated too."""
    run("track", "track", model, values=values | {"revision": None}, revision=values["revision"])


@app.command()
@flags("ckpt_a", "ckpt_b", "revision_a", "revision_b", "data", CompareOptions)
def compare(
    a: Annotated[str, typer.Argument(help=_MODEL, metavar="A")],
    b: Annotated[str, typer.Argument(help="The other model.", metavar="B")],
    **values: Any,
) -> None:
    """Are two checkpoints the same up to gauge, and which heads moved?"""
    run("compare", "compare", a, b, values=values)


@app.command()
@flags(ModelOptions)
def inspect(model: Model, **values: Any) -> None:
    """What was found in this model, and which checks it passed."""
    from headgauge.cli.inspecting import describe, show

    with redirect_stdout(sys.stderr):
        description = describe(headgauge.attach(model, **as_arguments(values)))
    if values["json"]:
        print(json.dumps(description))
    elif not values["quiet"]:
        show(description)


@app.command()
@flags()
def report(
    results: Annotated[
        str, typer.Argument(help="A results.json, or its folder.", metavar="RESULTS")
    ],
    out: Annotated[str | None, Option(metavar="DIR", help="Default: beside the results.")] = None,
    figures: Annotated[str | None, Option(help="Also write each chart as png, svg or pdf.")] = None,
    **values: Any,
) -> None:
    """Draw the report again, without the model."""
    from headgauge.files import write_text
    from headgauge.report.figures import save_figures
    from headgauge.report.page import html
    from headgauge.report.results import results_file

    stored, source = headgauge.read_results(results), results_file(results)
    folder = Path(out) if out else source.parent
    if (folder / "report.html").resolve() == source.resolve():
        raise HeadgaugeError(f"The report would overwrite {source}; choose another --out.")
    if figures:
        save_figures(stored, folder, figures)
    write_text(folder / "report.html", html(stored))
    present(stored, folder, values)
