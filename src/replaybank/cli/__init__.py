"""The `replaybank` command."""

import json
import sys
from collections.abc import Sequence

from replaybank.core.errors import needs_extra


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default the process's, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with needs_extra("cli", "The replaybank command"):
            from replaybank.cli.app import run
    except ModuleNotFoundError as error:
        print(f"error: {error}", file=sys.stderr)
        if "--json" in arguments:
            print(json.dumps({"error": str(error)}, indent=2))
        return 3  # `Status.FAILED`, whose module needs the extra.
    return run(arguments)
