"""The command line: parse, call, print. Nothing here imports torch until a command runs."""

import sys

from headgauge.cli.commands import app
from headgauge.errors import CheckFailed, HeadgaugeError
from headgauge.progress import printable


def main() -> None:
    try:
        app(prog_name="headgauge")
    except HeadgaugeError as error:
        print(f"headgauge: {printable(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CheckFailed) else 2)
