"""Times the default audit beside that of another checkout, and compares their intervals and roles.

git worktree add /tmp/before 0aef490
python benchmarks/audit.py MODEL /tmp/before/src
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from common import conditions, measure_command

SOURCE = Path(__file__).parent.parent / "src"


def program(source, kernel):
    """Returns what follows `python` to run the command of the checkout `source`."""
    lines = (
        f"import sys, torch; sys.path.insert(0, {str(source)!r})",
        f"torch.backends.mkldnn.enabled = {kernel == 'on'}",
        "from headgauge.cli import main; main()",
    )
    return "-c", "\n".join(lines)


def flat(table):
    return np.array([value for row in table for value in row], float)


def compare_widths(name, before, now):
    """Prints the widths of the intervals as shares of those before."""
    old, new = (flat(sweep["high"]) - flat(sweep["low"]) for sweep in (before, now))
    largest = np.argsort(-flat(before["delta"]))[:10]
    n_clear = [((flat(s["low"]) > 0) | (flat(s["high"]) < 0)).sum() for s in (before, now)]
    print(
        f"  {name}: median width {np.median(new) / np.median(old):.2f}, and of the ten largest "
        f"{np.median(new[largest]) / np.median(old[largest]):.2f}; {n_clear[1]} heads beyond "
        f"noise, against {n_clear[0]}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("before", help="The folder src of the other checkout")
    parser.add_argument("--kernels", nargs="*", default=["on", "off"], choices=["on", "off"])
    parser.add_argument("--out", help="A folder in which to keep the results")
    arguments = parser.parse_args()
    print(f"{arguments.model}; {conditions()}")
    for kernel in arguments.kernels:
        with tempfile.TemporaryDirectory() as scratch:
            (old_seconds, _, before), (seconds, gigabytes, now) = (
                measure_command(
                    "audit",
                    arguments.model,
                    out=Path(arguments.out or scratch, f"{name}-{kernel}"),
                    program=program(source, kernel),
                )
                for name, source in (("before", arguments.before), ("now", SOURCE))
            )
        parts = ", ".join(f"{part} {time:.0f}" for part, time in now["run"]["seconds"].items())
        print(
            f"oneDNN {kernel}: {seconds:.0f} s ({parts}) and {gigabytes:.1f} GB, against "
            f"{old_seconds:.0f} s: {old_seconds / seconds:.2f}x; {now['ablation']['runner']}"
        )
        print(f"  same roles: {before['roles'] == now['roles']}")
        compare_widths("damage", before["ablation"], now["ablation"])
        for name, probe in now["probes"].items():
            compare_widths(name, before["probes"][name], probe)


if __name__ == "__main__":
    main()
