"""The files under deploy/, parsed."""

import json
import re
import shlex

import yaml

from tests.support.docs import ROOT

DEPLOY = ROOT / "deploy"


def read_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def instructions(keyword):
    """The arguments of each of the Dockerfile's instructions of this kind."""
    return re.findall(rf"(?m)^{keyword} (.*)", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""))


def image_environment():
    return dict(word.split("=", 1) for line in instructions("ENV") for word in shlex.split(line))


def alert_rules():
    return [rule for group in read_yaml("prometheus/alerts.yml")["groups"] for rule in group["rules"]]


def dashboard():
    return json.loads((DEPLOY / "grafana/dashboards/convserve.json").read_text())


def dashboard_panels():
    """Every panel but the rows, with those inside collapsed rows."""
    panels = (each for panel in dashboard()["panels"] for each in (panel, *panel.get("panels", ())))
    return [panel for panel in panels if panel["type"] != "row"]
