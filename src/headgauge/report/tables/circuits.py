"""Builds the tables on the circuit of one task."""

from headgauge.heads import head_name
from headgauge.report.tables.table import ReportTable, interval_cells
from headgauge.report.words import number, percent
from headgauge.results.layers import measured
from headgauge.results.results import Sections


def best_edges(results: Sections) -> ReportTable | None:
    """Lists the best-ranked edges, with their estimated and their exact damage."""
    if not results.circuit:
        return None
    rows = [
        (
            edge.source,
            edge.target,
            edge.input or "",
            number(edge.estimate, signed=True),
            *interval_cells(edge.delta, edge.low, edge.high),
        )
        for edge in results.circuit.edges[:20]
    ]
    header = ("From", "To", "Into", "Estimate", "Exact", "95% low", "95% high")
    return ReportTable("The best-ranked edges", header, rows)


def direct_shares(results: Sections) -> ReportTable | None:
    """Lists the parts that add most to the logit difference directly, the rest, and the sum."""
    circuit = results.circuit
    if not circuit or not circuit.direct:
        return None
    shares = {
        head_name(results.layers, head): share for head, share in measured(circuit.direct).items()
    }
    shares |= circuit.direct_other or {}
    total = sum(shares.values())
    largest = sorted(shares, key=lambda name: -abs(shares[name]))[:10]
    listed_shares = {name: shares[name] for name in largest}
    listed_shares["all others"] = total - sum(listed_shares.values())
    listed_shares["sum"] = total
    rows = [(name, number(share, 3, signed=True)) for name, share in listed_shares.items()]
    return ReportTable("Direct shares of the logit difference", ("Part", "Share"), rows)


def faithfulness(results: Sections) -> ReportTable | None:
    """Lists how much of the task is recovered by circuits of each size."""
    if not results.circuit:
        return None
    rows = [
        (
            f"{point.n_edges:,}",
            *map(percent, (point.recovered, point.low, point.high)),
            number(point.kl, 2),
        )
        for point in results.circuit.faithfulness
    ]
    header = ("Edges kept", "Recovered", "95% low", "95% high", "KL, nats")
    return ReportTable("Faithfulness", header, rows)
