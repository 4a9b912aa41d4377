"""The `holdall` command: arguments in, tables and progress out."""

import io
import sys
from collections.abc import Sequence

from holdall.cli.commands import app
from holdall.errors import HoldallError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. A fault in what the user gave is one line on stderr; only a bug is a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a pipe's code page lacks most scripts
    try:
        app(arguments, prog_name="holdall")
    except (HoldallError, OSError) as error:
        sys.stderr.write(f"error: {' '.join(str(error).splitlines())}\n")  # in one piece: ranks share a terminal
        sys.exit(1)
