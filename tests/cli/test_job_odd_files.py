"""Malformed array files, circles of links, and names that a terminal would obey."""

import io
import json
import os
import sys
import zipfile

import numpy as np
import pytest

from convserve.cli.common import CommandError
from convserve.cli.job_inputs import find_sources
from convserve.cli.job_outputs import OutputFolder
from convserve.cli.main import run_app
from convserve.client.jobs.items import pack_items, with_checksums

X, W = np.ones((1, 3, 8, 8), "f4"), np.ones((2, 3, 3, 3), "f4")
ESCAPES = "\x1b[2J\x9b0m\r\u202e"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def headers(*inputs):
    sources = find_sources("forward", inputs, [])
    return [with_checksums(item).header for item in pack_items("forward", (source.load() for source in sources))]


def safetensors(shape, offsets, dtype="F32"):
    table = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}).encode()
    return len(table).to_bytes(8, "little") + table + bytes(16)


def npy(shape, descr="<f4"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(16)


def npz(content, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("x.npy", content)
    return file.getvalue()


def test_malformed_file_fails_alone(folder):
    sizes = (2**70, 2**62, 2**40, -(2**70))
    contents = [safetensors([size], [0, 4 * size]) for size in sizes]
    contents += [safetensors([-1], [4, 0]), safetensors([0, 2**70], [0, 0]), safetensors([1], [2**70, 2**70 + 4])]
    contents += [safetensors([1.0], [0, 4]), safetensors("a", None), safetensors([1], [0, 4], [])]
    contents += [wrap(npy(shape)) for wrap in (bytes, npz) for size in sizes for shape in ((size,), (0, size, size))]
    contents += [npy((2**70,), "<U0"), npy((1,), ("<f4", 2**40)), npy((2**70,)) + bytes(2**22)]
    for number, content in enumerate(contents):
        (folder / f"{number}.npy").write_bytes(content)
    os.mkfifo(folder / "pipe.npy")
    (folder / "loop.npy").symlink_to("loop.npy")
    assert [bool(each.failure) for each in headers("in")] == [True] * (len(contents) + 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_no_damaged_byte_of_an_archive_stops_the_others(folder, compression):
    content = npz(npy((4,)), compression)
    for at in range(len(content)):
        (folder / f"{at}.npz").write_bytes(content[:at] + bytes([content[at] ^ 0x41]) + content[at + 1 :])
    found = headers("in")
    assert len(found) == len(content)
    assert len({each.x.checksum for each in found if not each.failure}) == 1


def test_impossible_names_and_nesting_in_a_manifest(folder):
    (folder / "items.json").write_text(json.dumps([{"x": "\ud800.npy"}, {"x": "a" * 5000 + ".npz:k"}]))
    assert [bool(each.failure) for each in headers("in/items.json")] == [True, True]
    for text in ("[" * 100_000, '{"x": ' + "1" * 5000 + "}"):
        (folder / "items.json").write_text(text)
        with pytest.raises(CommandError, match="not valid JSON"):
            headers("in/items.json")


@pytest.mark.parametrize("pattern", ["in", "in/**", "in/**/*.npy", "**/**/?.npy"])
def test_links_are_followed_but_not_in_circles(folder, pattern):
    for name in ("in/a", "in/deep/b", "in/.hidden/c", ".elsewhere/d"):
        os.makedirs(os.path.dirname(name), exist_ok=True)
        np.save(name, X)
    for link, target in {
        "latest": ".",
        "current": ".",
        "deep/up": "..",
        "far": "../.elsewhere",
        "self": "self",
    }.items():
        (folder / link).symlink_to(target)
    assert [each.name for each in headers(pattern)] == ["a.npy", "deep/b.npy", "far/d.npy"]


def test_link_to_itself_in_the_output_folder_fails_one_result(folder):
    (folder / "self").symlink_to("self")
    output = OutputFolder(folder, force=False)
    with pytest.raises(OSError, match="self"):
        output.write(output.path_for(0, "self/a"), X)


def test_no_command_prints_a_control_character(server, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["convserve", "job", *arguments, "--address", server.address])
        with pytest.raises(SystemExit) as end:
            run_app()
        output, errors = capsys.readouterr()
        printed = f"{output}{errors}{end.value.code}"
        assert printed.replace("\n", "").isprintable(), ascii(printed)
        return output.strip(), printed

    np.save("w", W)
    np.save("in/good", X)
    for name in (f"in/{ESCAPES}.npy", os.fsdecode(b"in/\xff.npy")):
        with open(name, "w") as file:
            file.write("?")
    job_id, printed = run("submit", "forward", "in", "--w", "w.npy", "--tuning", "off")
    with open(f"{ESCAPES}.csv", "w") as file:
        file.write("x,w\n,w.npy")
    for text in (
        printed,
        run("watch", job_id)[1],
        run("fetch", job_id, "-o", ESCAPES + os.fsdecode(b"\xff"))[1],
        run("submit", "forward", f"in/{ESCAPES}.npy", "--w", "w.npy")[1],
        run("submit", "forward", "in", "--w", f"in/{ESCAPES}.npy")[1],
        run("submit", "forward", f"{ESCAPES}.csv")[1],
        run("submit", "forward", f"absent{ESCAPES}")[1],
    ):
        assert r"\x1b[2J" in text
    run("delete", job_id)
