import json
from importlib import metadata

import numpy as np
import pytest

from convserve.core.units import parse_bytes
from tests.support.oracle import Case, assert_close
from tests.support.servers import Server, run_command

CASE = Case((2, 3, 9, 8), (4, 3, 3, 3), stride=(2, 1), padding=((1, 0), (2, 1)))
OPTIONS = ("--stride", "2,1", "--padding", "1,2,0,1")
SHAPES = 'x,w,stride,padding,op\n2x3x9x8,4x3x3x3,2x1,"1,2,0,1",all\n'


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONVSERVE_ADDRESS", server.address)
    monkeypatch.setenv("CONVSERVE_STATE_DIR", str(tmp_path / "state"))
    for name, array in zip(("x", "w", "dy"), CASE.operands(), strict=True):
        np.save(name, array)
    (tmp_path / "shapes.csv").write_text(SHAPES)

    def run(*arguments, status=0):
        result = run_command(*arguments)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr if status else result.stdout

    return run


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("forward", ["x.npy", "w.npy"]),
        ("dgrad", ["dy.npy", "w.npy", "--x-shape", "2x3x9x8"]),
        ("wgrad", ["dy.npy", "x.npy", "--w-shape", "4,3,3,3"]),
    ],
)
@pytest.mark.slow
def test_run(run, op, arguments):
    run("run", op, *arguments, "-o", "result", *OPTIONS)
    assert_close(np.load("result"), CASE.expected(op, *CASE.operands()), "float32")


def test_run_on_bfloat16_files(run):
    case = Case((1, 2, 9), (3, 2, 3), "bfloat16")
    x, w, dy = case.operands()
    np.save("x", x)
    np.save("w", w)
    run("run", "forward", "x.npy", "w.npy", "-o", "y.npy")
    assert_close(np.load("y.npy").view(x.dtype), case.expected("forward", x, w, dy), "bfloat16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["forward", "x.npy", "w.npy"], "dy.npy exists"),
        (["forward", "x.npy", "dy.npy", "--force"], "has 3 channels"),
        (["forward", "x.npy", "absent.npy", "--force"], "absent.npy"),
        (["forward", "shapes.csv", "w.npy", "--force"], "shapes.csv is not a .npy file"),
        (["forward", "cut.npy", "w.npy", "--force"], "cut.npy cannot be read"),
        (["dgrad", "dy.npy", "w.npy", "--force"], "dgrad needs --x-shape"),
        (["wgrad", "dy.npy", "x.npy", "--w-shape=4x3x3x3", "--bias=x.npy"], "--bias has no meaning for wgrad"),
    ],
)
@pytest.mark.slow
def test_failed_run_names_the_cause_and_leaves_files_alone(run, tmp_path, arguments, message):
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-8])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run("run", *arguments, "-o", "dy.npy", status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_output_goes_through_a_link(run, tmp_path):
    (tmp_path / "link.npy").symlink_to("dy.npy")
    run("run", "forward", "x.npy", "w.npy", "-o", "link.npy", "--force", *OPTIONS)
    assert_close(np.load("dy.npy"), CASE.expected("forward", *CASE.operands()), "float32")
    assert "name a file" in run("run", "forward", "x.npy", "w.npy", "-o", ".", "--force", status=1)


def test_version(run):
    assert run("--version") == f"convserve {metadata.version('convserve')}\n"


def test_info(run, engine):
    assert json.loads(run("info", "--json"))["engine"] == engine
    assert "workspace_limit" in run("info")


def test_tune_shows_every_candidate_and_run_pins_one(run):
    arguments = ("tune", "--x", "2x3x9x8", "--w", "4x3x3x3", *OPTIONS, "--precision", "direct")
    ((_, candidates),) = (report.values() for report in json.loads(run(*arguments, "--json")))
    table = run(*arguments)
    assert all(each["algorithm_id"] in table for each in candidates)
    assert "precision direct forbids fft" in table
    pin = candidates[1]
    assert pin["algorithm"] in run(
        "run", "forward", "x.npy", "w.npy", "-o", "y", *OPTIONS, "--algo", pin["algorithm_id"]
    )


def test_tune_goes_on_past_a_shape_that_fails(run, tmp_path):
    (tmp_path / "shapes.csv").write_text("x,w,flip,workspace_limit\n1x1x5,1x1x2,yes,0\n1x1x6,1x1x2,yes,1MiB\n")
    result = run_command("tune", "shapes.csv")
    assert result.returncode == 1
    assert "shapes.csv, line 2: " in result.stderr
    assert "x=1x1x6" in result.stdout


@pytest.mark.slow
def test_warm_export_clear_import(run, start_server, tmp_path):
    with start_server(warm="shapes.csv") as warmed:
        assert warmed.metric("convserve_tunings_total") == 3
    listed = json.loads(run("cache", "list", "--json"))
    assert sorted(entry["problem"].split()[0] for entry in listed) == ["dgrad", "forward", "wgrad"]
    run("cache", "export", "tuned.json")
    assert "tuned.json exists" in run("cache", "export", "tuned.json", status=1)
    assert "removed 3" in run("cache", "clear")

    exported = (tmp_path / "tuned.json").read_text()
    for damaged in (exported[:-9], exported.replace("wgrad", "Wgrad"), exported.replace('export": 1', 'export": 2')):
        (tmp_path / "damaged.json").write_text(damaged)
        assert "damaged.json" in run("cache", "import", "damaged.json", status=1)
    assert "0 entries" in run("cache", "list")

    assert "imported 3" in run("cache", "import", "tuned.json", "--state-dir", "elsewhere")
    other = start_server(tmp_path / "elsewhere")
    for op in ("forward", "dgrad", "wgrad"):
        CASE.check(other.client, op)
    assert other.metric("convserve_tunings_total") == 0


def test_flags_come_from_variables_too(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVSERVE_WORKSPACE_LIMIT", "3MiB")
    monkeypatch.setenv("CONVSERVE_QUEUE_LENGTH", "5")
    with Server(tmp_path, engine="cpu", queue_length=6) as server:
        limits = server.client.info().limits
    assert (limits["workspace_limit"], limits["queue_length"]) == (3 * 2**20, 6)


def test_cudnn_without_a_gpu_gives_the_cause_and_the_cure(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    message = run("serve", "--engine", "cudnn", "--listen", "0", "--metrics-listen", "off", status=1)
    assert "NVIDIA" in message
    assert "--engine cpu" in message


def test_demo(run):
    output = run("demo")
    assert (output.count("miss, tuned in"), output.count(" hit ")) == (3, 3)
    assert "Every result agrees" in output


def test_sizes():
    assert [parse_bytes(text) for text in ("12", "500MB", "1.5 kib", "4G")] == [12, 5 * 10**8, 1536, 4 * 10**9]
