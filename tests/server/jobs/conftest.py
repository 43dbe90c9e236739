import pytest

from convserve.client.jobs import upload


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(upload, "_SEGMENT_ITEMS", 4)
