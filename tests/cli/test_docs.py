"""The manual's examples run as written, and its lists are whole."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import scipy.ndimage
import tifffile
import typer.main
import zarr

import convserve.client
from convserve.cli.main import app
from convserve.core.errors import ERRORS
from tests.support.docs import ROOT, code_blocks, table
from tests.support.scipy_cases import assert_same

PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
# The first two have tests of their own, and the last shows source code.
NOT_RUN = ("docs/programs.md", "docs/recipes.md", "CONTRIBUTING.md")


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page, "python") and page not in NOT_RUN])
@pytest.mark.usefixtures("sigpy_restored")
def test_python_examples(server, monkeypatch, page):
    monkeypatch.setenv("CONVSERVE_STATE_DIR", str(server.state_dir))
    monkeypatch.setenv("CONVSERVE_ADDRESS", server.address)
    before = server.metric("convserve_requests_total", code="OK")
    exec("\n".join(code_blocks(page, "python")), {})
    assert server.metric("convserve_requests_total", code="OK") > before


@pytest.mark.slow
def test_command_line_examples(start_server, tmp_path):
    server = start_server()
    np.save(tmp_path / "x", np.ones((2, 3, 32, 32), "f4"))
    np.save(tmp_path / "w", np.ones((8, 3, 3, 3), "f4"))
    (tmp_path / "shapes.csv").write_text(*code_blocks("docs/cli.md", "csv"))
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CONVSERVE_ADDRESS": server.address,
        "CONVSERVE_STATE_DIR": str(server.state_dir),
    }
    script = "".join(code_blocks("docs/cli.md", "sh"))
    output = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=os.environ | environment, text=True)
    assert np.load(tmp_path / "up.npy").shape == (2, 3, 32, 32)
    assert "imported 8 entries" in output


@pytest.mark.slow
def test_program_examples(server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    test_python_examples(server, monkeypatch, "docs/programs.md")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    output = subprocess.check_output(["bash", "-ec", *code_blocks("docs/programs.md", "sh")], text=True)
    assert "logits ?x10" in output
    assert output.endswith("net is removed\n")


@pytest.mark.slow
def test_recipes(server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONVSERVE_ADDRESS", server.address)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    exec("\n".join(code_blocks("docs/recipes.md", "python")), made := {})
    subprocess.run(["bash", "-ec", "".join(code_blocks("docs/recipes.md", "sh"))], check=True)
    stack, specimen = made["stack"], made["specimen"]
    assert_same(made["smooth"], scipy.ndimage.gaussian_filter(stack[12], 2.0, output="f4"))
    assert np.linalg.norm(made["sharp"] - specimen) < 0.8 * np.linalg.norm(stack - specimen)
    drawn, shown = (np.asarray(PIL.Image.open(each / "deconvolution.png"), int) for each in (tmp_path, ROOT / "docs"))
    assert np.abs(drawn - shown).mean() < 2
    expected = scipy.ndimage.convolve(stack, made["psf"], output="f4")
    for day in (1, 2, 3):
        assert_same(tifffile.imread(f"filtered/day{day}.tif"), expected)
    assert_same(zarr.open("smooth.zarr")[:], scipy.ndimage.gaussian_filter(stack, (1, 2, 2), output="f4"))


@pytest.mark.slow
def test_job_examples(server, tmp_path):
    (tmp_path / "scans").mkdir()
    for name, shape in (("scans/1", (1, 2, 9)), ("scans/2", (1, 2, 5)), ("w", (3, 2, 3))):
        np.save(tmp_path / name, np.ones(shape, "f4"))
    (tmp_path / "items.csv").write_text(*code_blocks("docs/jobs.md", "csv"))
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CONVSERVE_ADDRESS": server.address}
    (script,) = code_blocks("docs/jobs.md", "sh")
    script += script.replace("scans/", "items.csv")
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=os.environ | environment, check=True)
    shapes = {path.stem: np.load(path).shape for path in (tmp_path / "smooth").iterdir()}
    assert shapes == {"1": (1, 3, 9), "left": (1, 3, 9), "2": (1, 3, 5), "right": (1, 3, 5)}


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_example(server):
    (script,) = code_blocks("docs/protocol.md", "sh")
    output = subprocess.check_output(["bash", "-ec", script.replace("127.0.0.1:50051", server.address)], text=True)
    services, brace, reply = output.partition("{")
    assert {"convserve.v1.ConvService", "grpc.health.v1.Health"} <= set(services.split())
    assert json.loads(brace + reply)["result"]["values"] == [12, 23, 34]


def first_column(page, heading):
    return {row[0].strip("`") for row in table(page, heading)[1:]}


def test_every_flag_is_documented_and_has_a_variable():
    options = [each for each in typer.main.get_command(app).commands["serve"].params if not each.hidden]
    assert first_column("docs/configuration.md", "Flag") == {each.opts[0] for each in options}
    assert [each.envvar for each in options] == [f"CONVSERVE_{each.name.upper()}" for each in options]


def test_every_metric_is_documented(server):
    assert first_column("docs/monitoring.md", "Metric") == set(re.findall(r"# TYPE (\w+)", server.metrics_page()))


def test_every_error_is_exported_and_documented():
    assert (
        first_column("docs/sdk.md", "Error") == {kind.__name__ for kind in ERRORS[1:]} < set(convserve.client.__all__)
    )
    assert first_column("docs/protocol.md", "Reason") == {kind.reason for kind in ERRORS}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        text = "" if target.is_dir() else target.read_text(errors="replace")
        assert anchor in [
            "",
            *(title.lower().replace(" ", "-").replace("'", "") for title in re.findall(r"(?m)^#+ (.*)", text)),
        ]
