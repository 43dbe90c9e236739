"""`job retry`, and how commands name jobs."""

import json
import os

import numpy as np
import pytest

from convserve.cli.common import CommandError
from convserve.cli.image_axes import ImageAxes
from convserve.cli.job_notes import ItemNote, JobNote
from convserve.cli.operands import Filter
from convserve.client.jobs.items import NamedItem
from tests.support.oracle import Case, assert_close
from tests.support.servers import frozen

CASE = Case((1, 2, 6, 7), (3, 2, 3, 3), stride=2, padding=1, padding_mode="reflect")
X, W, DY = CASE.operands()
OPTIONS = ("--stride", 2, "--padding", 1, "--padding-mode", "reflect")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    np.save("w", W)


@pytest.fixture
def job(convserve):
    return lambda *arguments: convserve("job", *arguments)


def damage(path):
    with open(path, "wb") as file:
        file.write(b"PK\x03\x04")


def test_a_retry_keeps_the_names_that_collisions_gave(job):
    np.save("in/a", X)
    damage("in/a.npz")
    np.save("in/b", X[:, :1])
    damage("in/pack.npz")
    first = job("submit", "forward", "in", "--w", "w.npy", *OPTIONS, "--label", "May").out
    assert "3 of 4 items failed" in job("fetch", first, "-o", "out").error

    np.savez("in/a.npz", X + 1)
    np.savez("in/pack.npz", p=X + 2, q=X + 3)
    second = json.loads(job("retry", first, "--json").out)
    assert (second["items"], second["failed"], second["label"]) == (4, 1, "May")
    assert "b.npy" in job("fetch", second["id"], "-o", "out").error
    np.save("in/b", X + 4)
    third = job("retry", second["id"]).out
    assert job("fetch", third, "-o", "out").out == "wrote 1 results to out"
    for offset, name in enumerate(["a", "a~1", "pack/p", "pack/q", "b"]):
        assert_close(np.load(f"out/{name}.npy"), CASE.expected("forward", X + offset, W, DY), "float32")
    done = job("retry", third)
    assert done.out == third and "nothing to retry" in done.err


def test_a_sum_is_retried_whole(job):
    np.save("x", X)
    np.save("in/a", DY)
    damage("in/b.npy")
    first = job("submit", "wgrad", "in", "--x", "x.npy", "--w-shape", "3x2x3x3", "--sum", *OPTIONS).out
    job("watch", first)
    np.save("in/b", 2 * DY)
    job("fetch", job("retry", first).out, "-o", "out")
    assert_close(np.load("out/sum.npy"), CASE.expected("wgrad", X, W, 3 * DY), "float32")


def test_unfinished_items_are_retried(start_server, convserve):
    server = start_server()
    for number in range(3):
        np.save(f"in/{number}", X + number)
    with frozen(*server.pids("jobs")):
        first = convserve("job", "submit", "forward", "in", "--w", "w.npy", *OPTIONS, on=server).out
        assert "still running" in convserve("job", "retry", first, on=server).error
        convserve("job", "cancel", first, on=server)
    convserve("job", "fetch", convserve("job", "retry", first, on=server).out, "-o", "out", on=server)
    for number in range(3):
        assert_close(np.load(f"out/{number}.npy"), CASE.expected("forward", X + number, W, DY), "float32")


def test_a_changed_filter_is_refused_unless_no_result_is_kept(job):
    np.save("in/a", X)
    damage("in/b.npy")
    mixed = job("submit", "forward", "in", "--w", "w.npy", *OPTIONS).out
    np.save("w", W.astype("f8"))
    failed = job("submit", "forward", "in/a.npy", "--w", "w.npy", *OPTIONS).out
    np.save("w", 2 * W)
    for each in (mixed, failed):
        job("watch", each)
    assert "w.npy has changed since" in job("retry", mixed).error
    job("fetch", job("retry", failed).out, "-o", "out")
    assert_close(np.load("out/a.npy"), CASE.expected("forward", X, 2 * W, DY), "float32")


def test_a_job_from_the_sdk_has_no_files_to_read(server, job):
    submitted = server.client.submit("forward", [X, X[:, :1]], W)
    submitted.wait()
    assert "does not record its files" in job("retry", submitted.id).error


def test_a_repeated_key_may_come_from_another_folder(job):
    np.save("in/a", X)
    command = ("submit", "forward", "in", "--w", "w.npy", "--key", os.getcwd())
    first = job(*command).out
    os.renames("in", "moved/in")
    os.rename("w.npy", "moved/w.npy")
    os.chdir("moved")
    assert job(*command).out == first


@pytest.mark.parametrize(
    "note",
    ["not JSON", "[1]", '{"version": 1, "axes": [1]}', ItemNote(stem="../../a", suffix="/../x").write()],
)
def test_a_foreign_note_leads_nowhere(server, job, note):
    submitted = server.client.submit("forward", [NamedItem("a", {"x": X}, note=note)], W)
    assert not job("fetch", submitted.id, "-o", "out").error
    assert os.listdir("out") == ["a.npy"]


def test_notes_of_format_1_and_of_a_later_one():
    item = '{"version":1,"stem":"a~3","suffix":".tif","axes":[[1,2],null,[5],false],"members":[["x","/s/a.tif",null]]}'
    members, axes = (("x", "/s/a.tif", None),), ImageAxes((1, 2), None, (5,))
    assert ItemNote.read(item) == ItemNote("/s/a.tif", members, stem="a~3", suffix=".tif", axes=axes)
    job = '{"version":1,"filter":["constant",2.5,[0],[1,2],"uint16"],"items":4,"members":[["x","/s/a.tif",null]]}'
    assert JobNote.read(job) == JobNote(4, members, Filter("constant", 2.5, (0,), (1, 2), "uint16"))
    with pytest.raises(CommandError, match="later version"):
        ItemNote.read('{"version":2}')


def test_prefixes_and_deleting_several(server, job):
    ids = [server.client.submit("forward", [X], W).id for _ in range(17)]
    shared = next(each[0] for each in ids if sum(other[0] == each[0] for other in ids) > 1)
    assert "give more of the id" in job("delete", ids[0], shared).error
    assert job("delete", ids[0], "").error
    assert set(ids) <= {each.id for each in server.client.jobs()}
    assert job("delete", *(each[:12] for each in ids)).out.splitlines() == [f"{each} is deleted" for each in ids]
    assert not set(ids) & {each.id for each in server.client.jobs()}


@pytest.mark.parametrize(
    ("name", "text"),
    [("m.csv", "Scans of May\nsample;image\n1;in/a.npy\n"), ("m.json", '[{"sample": 1, "image": "in/a.npy"}]')],
)
def test_a_manifest_with_unknown_columns(job, name, text):
    with open(name, "w") as file:
        file.write(text)
    error = job("submit", "forward", name, "--w", "w.npy").error
    assert "sample, image, and forward needs x (or input, file, path), and may have w, bias, name" in error
