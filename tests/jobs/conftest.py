import pytest

from convserve.client import job_upload


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(job_upload, "_SEGMENT_ITEMS", 4)
