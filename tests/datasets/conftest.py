import pytest

from replaybank.datasets import columns


@pytest.fixture(params=[100, columns.CHUNK_BYTES], ids=["tiny chunks", "one chunk"])
def chunking(request, monkeypatch):
    """Run once with chunks of two or three steps, whose edges fall everywhere in the episodes."""
    monkeypatch.setattr(columns, "CHUNK_BYTES", request.param)
