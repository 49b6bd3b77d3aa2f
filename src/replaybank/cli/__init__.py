"""The `replaybank` command."""

import sys
from collections.abc import Sequence

from replaybank.cli.status import Status
from replaybank.core.errors import needs_extra


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default the process's, and return its exit status."""
    try:
        with needs_extra("cli", "The replaybank command"):
            from replaybank.cli.app import run
    except ModuleNotFoundError as error:
        print(f"error: {error}", file=sys.stderr)
        return Status.FAILED
    return run(sys.argv[1:] if arguments is None else arguments)
