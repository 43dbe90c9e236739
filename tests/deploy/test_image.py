"""Builds the cpu image and uses it: make test-image."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.deploy.files import DEPLOY
from tests.deploy.images import Builder, Image, debian_source, output_of, pip_settings
from tests.support.oracle import Case, assert_close
from tests.support.servers import COMMAND, eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not os.environ.get("TEST_IMAGE"), reason="needs root, buildah and debootstrap: make test-image"),
]

WITH_TOKENS = {"CONVSERVE_TOKEN_FILE": "/run/secrets/tokens"}
AWAIT_TASK = """
import re, time, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
while not re.search(rb"convserve_queue_depth{.*} [1-9]", opener.open("http://127.0.0.1:9464/metrics").read()):
    time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    builder = Builder(tmp_path_factory.mktemp("buildah"))
    try:
        builder.make_base()
        yield builder
    finally:
        shutil.rmtree(builder.folder)


@pytest.fixture(scope="module")
def image(builder):
    built = builder.build("cpu")
    assert built.returncode == 0, built.stdout[-3000:] + built.stderr[-3000:]
    return Image(builder, "convserve-cpu")


@pytest.fixture
def secrets(tmp_path):
    output_of(shutil.copy(DEPLOY / "make-secrets.sh", tmp_path))
    # An engine mounts the files without their folder.
    (tmp_path / "secrets").chmod(0o755)
    return tmp_path / "secrets"


def start_forward(container, folder, case, **variables):
    """Returns the client's process, which writes y.npy, and what that should hold."""
    x, w, dy = case.operands()
    np.save(folder / "x", x)
    np.save(folder / "w", w)
    command = container.on_its_network(*COMMAND, "run", "forward", "x.npy", "w.npy", "-o", "y.npy")
    expected = case.expected("forward", x, w, dy)
    return subprocess.Popen(
        command, cwd=folder, env=os.environ | variables, stderr=subprocess.PIPE, text=True
    ), expected


def token_of(secrets):
    return (secrets / "tokens").read_text().split()[1]


def assert_build_fails(built, message):
    assert built.returncode != 0
    # At the start of a line, since buildah also quotes the whole instruction.
    assert f"\n{message}" in f"\n{built.stderr}"


def test_wrong_accelerator_fails_the_build(builder):
    assert_build_fails(builder.build("gpu"), "ACCELERATOR is 'gpu'")


def test_rocm_without_miopen_fails_the_build(builder):
    assert_build_fails(builder.build("rocm"), "rocm needs a BASE with MIOpen")


def test_base_without_python_fails_the_build(builder):
    container = builder("from", "--pull-never", "base")
    Path(builder("mount", container), "usr/bin/python3").unlink()
    builder("commit", "--quiet", "--rm", container, "bare")
    assert_build_fails(builder.build("cpu", base="bare"), "BASE needs python3")


def test_it_holds_nothing_of_the_build(image):
    assert not (image.root / "source").exists()
    assert not (image.root / "opt/convserve/bin/pip").exists()
    for address in filter(None, (debian_source()[0], pip_settings().get("index-url"))):
        assert address not in image.description
        found = subprocess.run(["grep", "-rlF", address, image.root], capture_output=True, text=True)
        assert (found.returncode, found.stdout) == (1, "")


def test_it_runs_as_its_own_user(image):
    assert image.run("id").stdout.startswith("uid=10001(convserve) gid=10001(convserve)")


def test_it_refuses_to_start_with_no_authentication(image):
    refused = image.run(*image.config["Entrypoint"], *image.config["Cmd"])
    assert refused.returncode == 1
    assert "--token-file" in refused.stderr


def test_it_serves_those_with_a_token(image, secrets, tmp_path):
    case = Case((2, 3, 16, 16), (4, 3, 3, 3))
    with image.started(tmp_path / "state", secrets, **WITH_TOKENS) as container:
        eventually(container.is_healthy)
        status = dict(line.split(":", 1) for line in Path(f"/proc/{container.pid}/status").read_text().splitlines())
        assert (status["NSpid"].split()[-1], set(status["Uid"].split())) == ("1", {"10001"})
        assert os.statvfs(f"/proc/{container.pid}/root/tmp").f_flag & os.ST_RDONLY

        client, _ = start_forward(container, tmp_path, case)
        assert "needs a token" in client.communicate(timeout=60)[1]
        client, expected = start_forward(container, tmp_path, case, CONVSERVE_TOKEN=token_of(secrets))
        errors = client.communicate(timeout=60)[1]
        assert client.returncode == 0, errors
        assert_close(np.load(tmp_path / "y.npy"), expected, "float32")
        eventually(lambda: list((tmp_path / "state").rglob("*.json")))


def test_it_drains_on_sigterm(image, secrets, tmp_path):
    # Tuning this takes seconds, and on a busy machine most of the default time to drain.
    case = Case((16, 64, 96, 96), (64, 64, 7, 7))
    with image.started(tmp_path / "state", secrets, **WITH_TOKENS, CONVSERVE_DRAIN_SECONDS=60) as container:
        eventually(container.is_healthy)
        client, expected = start_forward(container, tmp_path, case, CONVSERVE_TOKEN=token_of(secrets))
        output_of(*container.on_its_network(sys.executable, "-c", AWAIT_TASK), timeout=60)
        os.kill(container.pid, signal.SIGTERM)
        assert not (tmp_path / "y.npy").exists()
        errors = client.communicate(timeout=60)[1]
        assert client.returncode == 0, errors
        assert_close(np.load(tmp_path / "y.npy"), expected, "float32")
        lines = [json.loads(line) for line in container.process.communicate(timeout=30)[1].splitlines()]
    assert container.process.returncode == 0
    assert any(line["message"].startswith("stopping") for line in lines)
    assert not [line for line in lines if line["level"] == "error" or "chmod" in line["message"]]


def test_its_health_check_passes_under_mutual_tls(image, secrets, tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
    output_of(*request.split(), cwd=secrets)
    (secrets / "key.pem").chmod(0o640)
    files = {"CERT": "cert.pem", "KEY": "key.pem", "CLIENT_CA": "cert.pem"}
    variables = {f"CONVSERVE_TLS_{name}": f"/run/secrets/{file}" for name, file in files.items()}
    with image.started(tmp_path / "state", secrets, **variables) as container:
        assert eventually(container.is_healthy)


def test_its_health_check_fails_until_the_server_is_ready(image, secrets, tmp_path):
    (secrets / "shapes.csv").write_text("x,w\n" + "".join(f"16x64x96x{96 + i},64x64x7x7\n" for i in range(20)))
    variables = {"CONVSERVE_INSECURE": "1", "CONVSERVE_WARM": "/run/secrets/shapes.csv"}
    with image.started(tmp_path / "state", secrets, **variables) as container:
        eventually(lambda: list((tmp_path / "state").rglob("*.json")), 60)
        assert not container.is_healthy()
        assert container.process.poll() is None
