"""Parses the command line, calls the library and prints. Only a running command imports torch."""

import sys

from headgauge.cli.commands import app
from headgauge.errors import CheckFailed, HeadgaugeError
from headgauge.progress import printable
from headgauge.spelling import on_command_line


def main() -> None:
    """Runs the command. Bad input exits with status 2, and a failed check with status 1."""
    try:
        with on_command_line():
            app(prog_name="headgauge")
    except HeadgaugeError as error:
        print(f"headgauge: {printable(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CheckFailed) else 2)
