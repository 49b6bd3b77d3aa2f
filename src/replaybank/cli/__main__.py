"""`python -m replaybank.cli`."""

import sys

from replaybank.cli import main

sys.exit(main())
