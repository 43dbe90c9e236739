"""What a release stored opens whole."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import scipy.ndimage
import tifffile
from typer.testing import CliRunner

from convserve.cli.main import app
from convserve.client import InvalidArgumentError, ProgramNotFoundError
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.programs.used_shapes import UsedShapes
from convserve.server.signature import TUNER_VERSION
from tests.release import contents
from tests.support.oracle import assert_close


@pytest.fixture(scope="module", params=contents.RELEASES)
def original(request):
    return contents.HERE / request.param / "state"


@pytest.fixture
def state(original, tmp_path):
    return shutil.copytree(original, tmp_path / "state")


def stored(folder):
    return [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))]


def files_in(state):
    return {path.relative_to(state) for path in state.rglob("*") if path.is_file()}


def test_server_opens_everything(original, state, tmp_path):
    is_first = original.parent.name == "0.1.0"
    with contents.start_server(state) as server:
        check_jobs(server.client, is_first)
        check_programs(server.client, is_first)
        if not is_first:
            check_image_job(server, tmp_path / "out")
            check_camera_program(server.client, state)
        check_cache(server.client, original, state)
        check_bar(server.client, original)
        assert server.client.info().restarts == 0
    # A job's inputs and program go when it ends, and SQLite merges its log into the database.
    passing = (".inputs", ".program", ".sqlite-wal", ".sqlite-shm")
    missing = files_in(original) - files_in(state)
    assert [path for path in missing if not (path.parts[0] == "jobs" and path.suffix in passing)] == []
    # Whatever the first start has migrated opens too.
    with contents.start_server(state) as server:
        check_jobs(server.client, is_first)


def check_jobs(client, is_first):
    jobs = {status.key: client.job(status.id) for status in client.jobs()}
    ends = {key: job.wait(timeout=200) for key, job in jobs.items()}
    assert {key: (end.state, end.items, end.finished, end.failed) for key, end in ends.items()} == {
        "done": ("done", 4, 4, 1),
        "summed": ("done", 3, 3, 0),
        "interrupted": ("done", 4, 4, 0),
        "waiting": ("done", 3, 3, 0),
        "cancelled": ("cancelled", 3, 0, 0),
        "program": ("done", 3, 3, 0),
        **({} if is_first else {"image": ("done", 1, 1, 0)}),
    }
    items = contents.job_items()
    outputs = contents.job_results("forward", items)
    for key, expected in {
        "done": outputs,
        "summed": [sum(contents.job_results("wgrad", items))],
        "interrupted": [sum(contents.job_results("wgrad", contents.INTERRUPTED_ITEMS))],
        "waiting": contents.job_results("dgrad", items),
        "program": [np.maximum(each, 0) for each in outputs],
    }.items():
        for pair in zip(jobs[key].results(errors="skip"), expected, strict=True):
            assert_close(*pair, "float32")

    assert ends["done"].label == "May scans"
    assert [name for name, _ in jobs["done"].results(errors="return", named=True)] == ["a", "misshapen", "b", "c"]
    assert [(each.item, type(each.error)) for each in jobs["done"].failures()] == [(1, InvalidArgumentError)]
    again = client.submit("wgrad", items, contents.JOB_CASE.w, sum=True, key="summed", padding=1, tuning="off")
    assert again.id == jobs["summed"].id


def check_image_job(server, folder):
    (job,) = (each for each in server.client.jobs() if each.key == "image")
    contents.job_command(server, "fetch", job.id, "-o", folder)
    expected = scipy.ndimage.convolve(contents.IMAGE, contents.PSF, np.float64, mode="mirror")
    with tifffile.TiffFile(folder / "image.tif") as file:
        assert file.pages[0].resolution == contents.RESOLUTION
        assert_close(file.asarray(), expected, "float32")


def check_camera_program(client, state):
    x, program = contents.CAMERA_INPUT, client.program("camera")
    assert [each.inputs for each in UsedShapes(state).read("camera") if each.is_named] == [(x.shape,)]
    assert program.info.max_batch == contents.CAMERA_MAX_BATCH
    assert_close(program(x), contents.camera_network_output(x), "float32")


def check_programs(client, is_first):
    fields = ("name", "version", "owner", "dtype", "precision", "deterministic", "tuning")
    assert [tuple(getattr(each, name) for name in fields) for each in client.programs()] == [
        *([] if is_first else [("camera", 1, f"token:{contents.OWNER}", "float32", "full", False, "off")]),
        ("half", 1, f"token:{contents.OWNER}", "float16", "direct", True, "wait" if is_first else "background"),
        ("replaced", 2, f"token:{contents.OWNER}", "float32", "full", False, "off"),
    ]
    x = contents.network_input(3)
    for name, seed, dtype in (("replaced", 1, "float32"), ("half", 2, "float16")):
        for pair in zip(client.program(name)(x.astype(dtype)), contents.network_outputs(seed, x), strict=True):
            assert_close(*pair, dtype)
    with pytest.raises(ProgramNotFoundError):
        client.program("removed")
    assert client.load_program(contents.network(0), name="removed").info.version == 3


def check_cache(client, original, state):
    reports, old = [], [entry["signature"] for entry in stored(original / "algorithms")]
    contents.check_cached_problems(client, reports.append)
    assert {each.cache_hit for each in reports} == {old[0]["tuner_version"] == TUNER_VERSION}
    # Apart from the tuner's version, the same calls have the same keys.
    now = [entry["signature"] for entry in stored(state / "algorithms")]
    asked = {each["summary"] for each in now if each["tuner_version"] == TUNER_VERSION}
    untimed = [each for each in old if each["summary"] in asked and not (each["timed"] or each["pin"])]
    assert len(untimed) >= len(reports) - 1
    assert [each for each in untimed if {**each, "tuner_version": TUNER_VERSION} not in now] == []


def check_bar(client, original):
    (bar,) = stored(original / "barred")
    (barred,) = bar["algorithms"]
    with pytest.raises(InvalidArgumentError, match="crashed or hung"):
        replace(contents.BARRED, policy={"algo": barred}).check(client, "forward")
    reports = []
    contents.BARRED.check(client, "forward", on_stats=reports.append)
    assert reports[0].algorithm_id != barred


def test_cache_entries_are_listed_exported_and_imported(original, state, tmp_path):
    def cache(*arguments, state):
        result = CliRunner().invoke(app, ["cache", *map(str, arguments), f"--state-dir={state}"])
        assert result.exit_code == 0, result.output
        return result.stdout

    entries = stored(original / "algorithms")
    expected = sorted((each["signature"]["summary"], each["trials"][0]["algorithm_id"]) for each in entries)
    cache("export", tmp_path / "today.json", state=state)
    for export in (tmp_path / "today.json", original.parent / "cache-export.json"):
        imported = tmp_path / export.stem
        cache("import", export, state=imported)
        assert files_in(imported / "algorithms") == files_in(original / "algorithms")
        for folder in (state, imported):
            listed = json.loads(cache("list", "--json", state=folder))
            assert sorted((each["problem"], each["algorithm_id"]) for each in listed) == expected
    assert f"{len(entries)} entries" in cache("list", state=state)


def test_kernel_is_read(state):
    assert KernelCache(state / "kernels").get(contents.KERNEL_KEY) == contents.KERNEL
