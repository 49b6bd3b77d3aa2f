"""The on-disk format that all runtimes save and load, and ways to look at a checkpoint without loading it."""

from replaybank.checkpoint.files import CheckpointError
from replaybank.checkpoint.reading import is_checkpoint, summary, verify

__all__ = ["CheckpointError", "is_checkpoint", "summary", "verify"]
