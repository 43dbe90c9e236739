import os
import random
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from convserve.core.dtypes import DType
from convserve.core.options import Precision
from convserve.core.problem import Softmax
from convserve.server import signature as signatures
from convserve.server.algo_cache import AlgoCache, CacheFolder, Trial, TuningResult
from convserve.server.signature import Signature, digest
from tests.support.docs import ROOT

ENTRY = TuningResult((Trial("id", "name", {"kernel": [1, 2]}, ("fft",), 0, 1e-3, 1e-7),))


def signature(length=1):
    return Signature(Softmax(DType.FLOAT32, 1, length, 1, False), Precision.FULL, False, 2**20, "gpu A", True)


@pytest.mark.parametrize(
    "change",
    [
        {"fingerprint": "gpu B"},
        {"precision": Precision.FAST},
        {"deterministic": True},
        {"workspace_limit": 1},
        {"timed": False},
        {"pin": "id"},
        {"problem": signature(2).problem},
    ],
)
def test_every_part_of_the_signature_is_in_the_key(tmp_path, change):
    AlgoCache(tmp_path, 10).put(signature(), ENTRY)
    assert AlgoCache(tmp_path, 10).get(signature()) == ENTRY
    assert AlgoCache(tmp_path, 10).get(replace(signature(), **change)) is None


def test_entry_of_another_tuner_version_is_a_miss_that_still_opens(tmp_path, monkeypatch):
    AlgoCache(tmp_path, 10).put(signature(), ENTRY)
    monkeypatch.setattr(signatures, "TUNER_VERSION", signatures.TUNER_VERSION + 1)
    assert AlgoCache(tmp_path, 10).get(signature()) is None
    assert [record.entry for record in CacheFolder(tmp_path).records()] == [ENTRY]


def test_entry_that_is_not_lasting_stays_off_the_disk(tmp_path):
    cache = AlgoCache(tmp_path, 10)
    cache.put(signature(), replace(ENTRY, persistent=False))
    assert (cache.get(signature()).chosen, CacheFolder(tmp_path).keys()) == (ENTRY.chosen, [])


def test_least_recently_used_entry_and_abandoned_files_go(tmp_path):
    folder = CacheFolder(tmp_path).path
    for length in (1, 2, 3):
        AlgoCache(tmp_path, 3).put(signature(length), ENTRY)
        os.utime(folder / f"{digest(signature(length).to_json())}.json", (length, length))
    for name in ("old.tmp", "new.tmp"):
        (folder / name).touch()
    os.utime(folder / "old.tmp", (1, 1))
    cache = AlgoCache(tmp_path, 3)
    cache.get(signature(1))
    cache.put(signature(4), ENTRY)
    assert [length for length in (1, 2, 3, 4) if AlgoCache(tmp_path, 3).get(signature(length))] == [1, 3, 4]
    assert [path.name for path in folder.glob("*.tmp")] == ["new.tmp"]


def test_writers_killed_at_any_moment_leave_whole_entries(tmp_path, caplog):
    program = f"""
from pathlib import Path
from tests.server.test_algo_cache import *
cache, large = AlgoCache(Path({str(tmp_path)!r}), 100), TuningResult(ENTRY.trials * 100)
for count in range(10**5):
    cache.put(signature(count % 3), large)
    if count == 3:
        print(flush=True)
"""
    writers = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=ROOT) for _ in range(3)]
    try:
        assert [writer.stdout.readline() for writer in writers] == [b"\n"] * 3
        for writer in writers:
            assert all(len(list(CacheFolder(tmp_path).records())) == 3 for _ in range(20))
            time.sleep(random.Random(writer.pid).random() / 100)
            writer.kill()
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert [len(record.entry.trials) for record in CacheFolder(tmp_path).records()] == [100] * 3
    assert not caplog.records
