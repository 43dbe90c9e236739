"""The deployment files name only what the server has, and agree with each other."""

import json
import re
import shutil
import stat
import subprocess
import sys
import tomllib
from pathlib import PurePosixPath

import grpc
import pytest
import typer.main
from grpc_health.v1 import health_pb2, health_pb2_grpc

from convserve.cli.main import app
from convserve.core.units import parse_bytes
from convserve.server.common.config import Config
from convserve.server.common.credentials import read_tokens
from convserve.server.engines.registry import ENGINE_CHOICES
from convserve.server.supervisor.ports import is_private
from tests.deploy.files import DEPLOY, image_environment, instructions, read_yaml
from tests.support.docs import ROOT

COMMANDS = typer.main.get_command(app).commands
# The longest that the server takes, after draining, to end its processes.
EXIT_SECONDS = 10
IMAGE = image_environment()
COMPOSE = read_yaml("compose.yaml")
STATEFUL_SET = read_yaml("kubernetes/statefulset.yaml")["spec"]
POD = STATEFUL_SET["template"]["spec"]
(CONTAINER,) = POD["containers"]
ENVIRONMENTS = {
    "compose": IMAGE | COMPOSE["services"]["convserve"]["environment"],
    "kubernetes": IMAGE | {each["name"]: each["value"] for each in CONTAINER["env"]},
}


def parse(command, arguments=(), environment=()):
    """The values that the command would get, by its own parser."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in dict(environment).items():
            patch.setenv(name, value)
        return COMMANDS[command].make_context(command, list(arguments)).params


def port(address):
    return int(address.rpartition(":")[2])


def test_every_variable_and_flag_that_is_mentioned_exists():
    options = [each for command in COMMANDS.values() for each in command.params]
    known = {name for each in options for name in (each.envvar, *each.opts)}
    of_other_programs = {"--build", "--no-install-recommends", "--no-cache-dir", "--no-log-init", "--home-dir", "--yes"}
    of_other_programs |= {"--uid", "--gid", "--directory", "--owner", "--group", "--mode"}
    of_other_programs |= {"--from", "--interval", "--start-period"}
    for path in (DEPLOY / "Dockerfile", *DEPLOY.glob("*.yaml"), *DEPLOY.glob("kubernetes/*.yaml")):
        assert set(re.findall(r"CONVSERVE_\w+|--[a-z][a-z-]+", path.read_text())) <= known | of_other_programs, path


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_the_server_takes_the_settings_and_asks_for_a_token(name):
    variables = {each for each in ENVIRONMENTS[name] if each.startswith("CONVSERVE_")}
    assert variables <= {each.envvar for each in COMMANDS["serve"].params}
    settings = parse("serve", environment=ENVIRONMENTS[name])
    assert settings["token_file"]
    assert not any(is_private(settings[each]) for each in ("listen", "metrics_listen"))


def test_the_image_agrees_with_the_server():
    settings = parse("serve", environment=IMAGE)
    assert not settings["insecure"]
    ports = [port(settings["listen"]), port(settings["metrics_listen"])]
    assert ports == [port(Config.listen), port(Config.metrics_listen)]
    assert list(map(int, instructions("EXPOSE")[0].split())) == [*ports, int(settings["lane_port"])]
    assert instructions("VOLUME") == [str(settings["state_dir"])]
    _, command, *arguments = json.loads(instructions("HEALTHCHECK")[0].partition(" CMD ")[2])
    check = parse(command, arguments)
    assert (check["address"], check["plaintext"]) == (settings["health_listen"], True)
    assert is_private(settings["health_listen"])


def test_the_image_gets_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    assert {f"!{folder}" for folder in packages.values()} <= set((ROOT / ".dockerignore").read_text().split())


@pytest.mark.parametrize("accelerator", ["cuda", "rocm"])
def test_a_gpu_override_names_an_extra_and_an_engine(accelerator):
    service = read_yaml(f"compose.{accelerator}.yaml")["services"]["convserve"]
    assert service["build"]["args"]["ACCELERATOR"] == accelerator
    assert service["build"]["args"].keys() <= {each.partition("=")[0] for each in instructions("ARG")}
    assert accelerator in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert service["environment"]["CONVSERVE_ENGINE"] in set(ENGINE_CHOICES) - {"auto", "cpu"}


def test_compose_agrees_with_the_server():
    service, settings = COMPOSE["services"]["convserve"], parse("serve", environment=ENVIRONMENTS["compose"])
    assert list(map(port, service["ports"])) == [port(settings["listen"]), int(settings["lane_port"])]
    assert service["ports"][1].endswith(":{lane_port}:{lane_port}".format(**settings))
    assert service["volumes"] == [f"state:{settings['state_dir']}"]
    assert [f"/run/secrets/{name}" for name in service["secrets"]] == [str(settings["token_file"])]
    assert int(service["stop_grace_period"].removesuffix("s")) >= settings["drain_seconds"] + EXIT_SECONDS
    (job,) = read_yaml("prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"convserve:{port(settings['metrics_listen'])}"]}]


def test_compose_publishes_on_loopback_and_mounts_what_exists():
    for service in COMPOSE["services"].values():
        assert all(each.startswith("127.0.0.1:") for each in service["ports"])
        for source, *_ in (each.split(":") for each in service["volumes"]):
            assert (DEPLOY / source).exists() if source.startswith("./") else source in COMPOSE["volumes"]


def test_grafana_finds_prometheus_and_the_dashboard():
    (source,) = read_yaml("grafana/datasource.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{port(COMPOSE['services']['prometheus']['ports'][0])}"
    assert source["jsonData"]["timeInterval"] == read_yaml("prometheus/prometheus.yml")["global"]["scrape_interval"]
    grafana = COMPOSE["services"]["grafana"]
    mounted = {target: DEPLOY / source for source, target, *_ in (each.split(":") for each in grafana["volumes"])}
    home = PurePosixPath(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert read_yaml("grafana/provider.yml")["providers"][0]["options"]["path"] == str(home.parent)
    assert (mounted[str(home.parent)] / home.name).is_file()
    assert grafana["environment"]["GF_SECURITY_ADMIN_PASSWORD__FILE"] == f"/run/secrets/{grafana['secrets'][0]}"


def test_secrets_are_made_once_and_for_the_containers_group(tmp_path):
    script = shutil.copy(DEPLOY / "make-secrets.sh", tmp_path)
    files = [tmp_path / each["file"] for each in COMPOSE["secrets"].values()]
    contents = []
    for _ in range(2):
        subprocess.run([script], check=True, capture_output=True)
        contents.append([file.read_text() for file in files])
    assert contents[0] == contents[1]
    (token,) = read_tokens(tmp_path / "secrets/tokens")
    assert token != (tmp_path / "secrets/grafana-password").read_text()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (tmp_path / "secrets", *files)] == [0o700, 0o640, 0o640]
    assert (tmp_path / ".env").read_text().split() == [f"SECRETS_GID={files[0].stat().st_gid}"]


def test_the_manifests_agree_with_the_server():
    settings = parse("serve", environment=ENVIRONMENTS["kubernetes"])
    listeners = {"grpc": "listen", "lanes": "lane_port", "health": "health_listen", "metrics": "metrics_listen"}
    ports = {name: port(settings[setting]) for name, setting in listeners.items()}
    assert {each["name"]: each["containerPort"] for each in CONTAINER["ports"]} == ports
    assert not is_private(settings["health_listen"])
    assert POD["terminationGracePeriodSeconds"] >= settings["drain_seconds"] + EXIT_SECONDS
    assert instructions("USER") == ["{runAsUser}:{runAsGroup}".format(**POD["securityContext"])]

    mounts = {each["name"]: each["mountPath"] for each in CONTAINER["volumeMounts"]}
    assert mounts[STATEFUL_SET["volumeClaimTemplates"][0]["metadata"]["name"]] == str(settings["state_dir"])
    (secret,) = (each for each in POD["volumes"] if "secret" in each)
    assert f"{mounts[secret['name']]}/{secret['secret']['items'][0]['path']}" == str(settings["token_file"])

    service = read_yaml("kubernetes/service.yaml")
    assert service["metadata"]["name"] == STATEFUL_SET["serviceName"]
    assert all(ports[each["targetPort"]] == each["port"] for each in service["spec"]["ports"])
    budget = read_yaml("kubernetes/disruption-budget.yaml")["spec"]
    labels = STATEFUL_SET["template"]["metadata"]["labels"]
    assert service["spec"]["selector"] == budget["selector"]["matchLabels"] == labels
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert CONTAINER[probe]["grpc"]["port"] == ports["health"]


def test_the_pods_volume_holds_one_identitys_quotas():
    settings = parse("serve", environment=ENVIRONMENTS["kubernetes"])
    (claim,) = STATEFUL_SET["volumeClaimTemplates"]
    # For compiled kernels and the algorithm cache.
    caches = 2 * 2**30
    needed = settings["job_bytes"] + settings["program_bytes"] + caches
    assert parse_bytes(claim["spec"]["resources"]["requests"]["storage"] + "B") >= needed


def test_make_and_the_image_install_the_pinned_cudnn(tmp_path):
    for target in (".base", ".dev"):
        command = ["make", "--dry-run", f"VENV={tmp_path}", "HAS_GPU=yes", f"{tmp_path}/{target}"]
        (extras,) = re.findall(r'pip install .*"\.\[(.*)\]"', subprocess.check_output(command, cwd=ROOT, text=True))
        assert {"cuda", "pinned"} <= set(extras.split(",")) or (target == ".dev" and sys.platform != "linux")
    (choice,) = (line.partition("&&")[0] for line in instructions("RUN") if "pip install" in line)
    for accelerator, extras in {"cuda": "[cuda,pinned]", "rocm": "[rocm]", "cpu": ""}.items():
        script = f'ACCELERATOR={accelerator}; {choice}; echo "$extra"'
        assert subprocess.check_output(["sh", "-c", script], text=True).strip() == extras


def test_the_server_answers_each_probe(server):
    with grpc.insecure_channel(server.address) as channel:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            request = health_pb2.HealthCheckRequest(service=CONTAINER[probe]["grpc"].get("service", ""))
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
