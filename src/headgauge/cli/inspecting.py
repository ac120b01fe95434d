"""The output of `inspect`."""

from typing import TYPE_CHECKING, Any

from headgauge.progress import printable
from headgauge.report.tables import Table
from headgauge.report.terminal import console, show_table
from headgauge.results.codec import encode

if TYPE_CHECKING:
    from headgauge.models.attached.model import Attached


def describe(model: "Attached") -> dict[str, Any]:
    spec = model.spec
    parts = {"tokenizer": spec.tokenizer, "processor": spec.processor}
    return {
        "model": model.name,
        "task": spec.task.name,
        "input": list(spec.modalities),
        "layout": model.layout,
        **{name: None if part is None else type(part).__name__ for name, part in parts.items()},
        "layers": [
            encode(site.layer) | {"query_key": "q" in site.rows, "proof": encode(site.proof)}
            for site in model.sites
        ],
        "architecture": [repr(stack) for stack in model.architecture],
        "lacks": model.lacks,
        "notes": model.notes,
    }


def show(found: dict[str, Any]) -> None:
    out = console()
    out.print(printable(found["model"]), style="bold")
    for key in ("task", "layout", "tokenizer", "processor"):
        if found[key]:
            out.print(f"{key.capitalize()}: {found[key]}")

    def row(layer: dict[str, Any]) -> tuple[str, ...]:
        present = [kv for h, kv in enumerate(layer["kv_head_of"]) if h not in layer["removed"]]
        errors = (layer["proof"].get(key) for key in ("error", "control"))
        return (
            layer["name"],
            *map(str, (len(present), len(set(present)), layer["d_head"], layer["value_gauge"])),
            *("n/a" if error is None else f"{error:.1g}" for error in errors),
            "proved" if layer["query_key"] and layer["proof"] else "unknown",
        )

    header = ("Layer", "Heads", "KV heads", "d_head", "Gauge", "Error", "Control", "Q and K")
    title = "A gauge must leave a small error, and the control (heads mixed up) a large one"
    show_table(out, Table(title, header, [row(layer) for layer in found["layers"]]))
    for line in (*found["notes"], *dict.fromkeys(found["lacks"].values())):
        out.print(printable(f"- {line}"))
    stacks = [f"hg.{stack}" for stack in found["architecture"]]
    out.print("\nTo declare this layout:", style="bold")
    listed = ", ".join(stacks)
    print("ARCHITECTURE =", listed if len(stacks) == 1 else f"[{listed}]")
