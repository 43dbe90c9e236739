"""The base install, outside the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]


def assert_demo_runs_after_installing(requirement, folder):
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "--quiet", requirement], check=True)
    output = subprocess.check_output([folder / "venv/bin/convserve", "demo"], cwd=folder, text=True)
    assert output.startswith("No usable GPU was found, so this runs on the CPU; `convserve selftest` says why.\n")
    assert "Every result agrees" in output
    output = subprocess.check_output([folder / "venv/bin/convserve", "selftest"], cwd=folder, text=True)
    assert "'cuda' is missing" in " ".join(output.split())


def test_wheel(tmp_path):
    subprocess.run([sys.executable, "-P", "-m", "build", "--outdir", tmp_path, ROOT], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = subprocess.check_output(
        ["git", "ls-files", "cli", "client", "core", "protos", "server"], cwd=ROOT, text=True
    )
    assert packed == {f"convserve/{name}" for name in sources.split()}
    assert_demo_runs_after_installing(wheel, tmp_path)


def test_git(tmp_path):
    assert_demo_runs_after_installing(f"git+{ROOT.as_uri()}", tmp_path)
