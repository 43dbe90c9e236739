import os

import pytest

from convserve.server.engines import kernel_cache
from convserve.server.engines.kernel_cache import KernelCache


def test_only_kernels_that_are_kept_outlast_the_store(tmp_path):
    cache = KernelCache(tmp_path)
    for name in ("loser", "winner"):
        cache.put(name, name.encode())
    with cache.persisting():
        assert cache.get("winner") == b"winner"
    assert [KernelCache(tmp_path).get(name) for name in ("loser", "winner")] == [None, b"winner"]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data + b"x", lambda data: data.replace(b"1", b"2", 1)],
)
def test_damaged_or_newer_file_is_a_miss(tmp_path, damage):
    cache = KernelCache(tmp_path)
    with cache.persisting():
        cache.put("key", b"kernel")
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert KernelCache(tmp_path).get("key") is None


def test_least_recently_used_files_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MAX_DISK_BYTES", 2500)
    cache = KernelCache(tmp_path)
    with cache.persisting():
        for name in "ab":
            cache.put(name, bytes(1000))
        for file in tmp_path.iterdir():
            os.utime(file, (0, 0))
        cache.get("a")
        cache.put("c", bytes(1000))
    assert [name for name in "abc" if KernelCache(tmp_path).get(name)] == ["a", "c"]


def test_unusable_folder_costs_only_the_lasting(tmp_path):
    (tmp_path / "file").touch()
    cache = KernelCache(tmp_path / "file" / "kernels")
    with cache.persisting():
        cache.put("key", b"kernel")
        assert cache.get("key") == b"kernel"
