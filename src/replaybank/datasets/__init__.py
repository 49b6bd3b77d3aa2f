"""Offline datasets as they are published: read them, audit them and export to them."""

from replaybank.datasets.dataset import Dataset
from replaybank.datasets.findings import Finding
from replaybank.datasets.reading import read

__all__ = ["Dataset", "Finding", "read"]
