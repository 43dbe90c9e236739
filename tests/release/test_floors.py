"""The oldest release of every dependency that pyproject.toml admits."""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.docs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = sorted(PROJECT["optional-dependencies"].keys() - {"dev", "networks", "pinned"})


def floors():
    lines = [*PROJECT["dependencies"], *(line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra])]
    for requirement in map(Requirement, lines):
        versions = [each.version for each in requirement.specifier if each.operator == ">="]
        assert versions, f"{requirement} has no floor"
        yield f"{requirement.name}=={versions[0]}"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.skipif(sys.platform != "linux", reason="the GPU extras are for Linux")
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the oldest NumPy has no wheel for this Python")
def test_everything_works_at_its_floor():
    # Not tmp_path, which would keep these 2 GB.
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "bin/python")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
        subprocess.run([*install, "--editable", f"{ROOT}[{','.join(EXTRAS)}]", *floors(), "pytest"], check=True)
        checks = [python, "-P", "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "tests/release/at_floors.py"]
        # Otherwise each of its many processes might compile the dependencies again.
        subprocess.run(["env", "-u", "PYTHONDONTWRITEBYTECODE", *checks], cwd=ROOT, check=True)
