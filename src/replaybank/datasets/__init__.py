"""Offline datasets as they are published: read them, audit them and export to them."""

from replaybank.datasets.dataset import Dataset
from replaybank.datasets.export.d4rl import write_d4rl
from replaybank.datasets.export.lerobot import write_lerobot
from replaybank.datasets.export.minari import write_minari
from replaybank.datasets.findings import Finding
from replaybank.datasets.reading import read
from replaybank.datasets.summaries import Stats

__all__ = ["Dataset", "Finding", "Stats", "read", "write_d4rl", "write_lerobot", "write_minari"]
