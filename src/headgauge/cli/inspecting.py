"""Describes an attached model for the command `inspect`."""

from typing import TYPE_CHECKING, Any

from headgauge.progress import printable
from headgauge.report.tables.table import ReportTable
from headgauge.report.terminal import console, show_table
from headgauge.results.codec import encode

if TYPE_CHECKING:
    from headgauge.models.attached.model import Attached


def describe(model: "Attached") -> dict[str, Any]:
    """Returns what `inspect --json` prints."""
    spec = model.spec
    return {
        "model": model.name,
        "task": spec.task.name,
        "input": list(spec.modalities),
        "layout": model.layout,
        "tokenizer": _class_name(spec.tokenizer),
        "processor": _class_name(spec.processor),
        "layers": [
            encode(site.layer) | {"query_key": "q" in site.rows, "proof": encode(site.proof)}
            for site in model.sites
        ],
        "architecture": [repr(stack) for stack in model.architecture],
        "lacks": model.lacks,
        "notes": model.notes,
    }


def _class_name(instance: object) -> str | None:
    return None if instance is None else type(instance).__name__


def show(description: dict[str, Any]) -> None:
    """Prints what `describe` returned, and ends with a declaration of the layout to paste."""
    out = console()
    out.print(printable(description["model"]), style="bold")
    for key in ("task", "layout", "tokenizer", "processor"):
        if description[key]:
            out.print(f"{key.capitalize()}: {description[key]}")

    title = "A gauge must leave a small error, and the control (heads mixed up) a large one"
    header = ("Layer", "Heads", "KV heads", "d_head", "Gauge", "Error", "Control", "Q and K")
    show_table(
        out, ReportTable(title, header, [_layer_row(layer) for layer in description["layers"]])
    )
    distinct_lacks = dict.fromkeys(description["lacks"].values())
    for remark in (*description["notes"], *distinct_lacks):
        out.print(printable(f"- {remark}"))

    stacks = [f"hg.{stack}" for stack in description["architecture"]]
    out.print("\nTo declare this layout:", style="bold")
    print("ARCHITECTURE =", stacks[0] if len(stacks) == 1 else f"[{', '.join(stacks)}]")


def _layer_row(layer: dict[str, Any]) -> tuple[str, ...]:
    kv_head_of_present = [
        kv_head for head, kv_head in enumerate(layer["kv_head_of"]) if head not in layer["removed"]
    ]
    proof = layer["proof"]
    return (
        layer["name"],
        str(len(kv_head_of_present)),
        str(len(set(kv_head_of_present))),
        str(layer["d_head"]),
        layer["value_gauge"],
        _error_text(proof.get("error")),
        _error_text(proof.get("control")),
        "proved" if layer["query_key"] and proof else "unknown",
    )


def _error_text(error: float | None) -> str:
    return "n/a" if error is None else f"{error:.1g}"
