import pytest

from replaybank.datasets.files import arrays


@pytest.fixture(params=[100, arrays.CHUNK_BYTES], ids=["tiny chunks", "one chunk"])
def chunking(request, monkeypatch):
    """Run once with chunks of two or three steps, whose edges fall everywhere in the episodes."""
    monkeypatch.setattr(arrays, "CHUNK_BYTES", request.param)
