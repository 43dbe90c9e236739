"""The dashboard's layout, and what the panels and the alerts tell their reader."""

import itertools
import re

from convserve.server.metrics.registry import OPS
from tests.deploy.files import alert_rules, dashboard, dashboard_panels, read_yaml
from tests.support.docs import table

# In Grafana's units of 38 pixels: what a browser shows on a screen of 1080.
SCREEN_HEIGHT = 21
NOT_CALLS = {
    *("put", "fetch", "free", "renew", "tune", "info", "attach", "unknown", "model_metadata"),
    *("submit_job", "get_job", "list_jobs", "fetch_results", "cancel_job", "delete_job", "list_items"),
    *("put_program", "get_program", "list_programs", "remove_program"),
}


def first_screen():
    return list(itertools.takewhile(lambda panel: panel["type"] != "row", dashboard()["panels"]))


def test_panels_do_not_overlap():
    top = dashboard()["panels"]
    for panels in (top, *(row["panels"] for row in top if row["type"] == "row")):
        cells = []
        for panel in panels:
            x, y, width, height = (panel["gridPos"][name] for name in "xywh")
            assert x + width <= 24, panel["title"]
            cells += itertools.product(range(x, x + width), range(y, y + height))
        assert len(cells) == len(set(cells))


def test_each_panel_has_a_title_of_its_own_a_description_and_a_data_source():
    panels = dashboard_panels()
    assert len({panel["title"] for panel in panels}) == len(panels)
    for panel in panels:
        assert panel.get("description"), panel["title"]
        assert panel["datasource"]["uid"] == "${datasource}"
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"])


def test_all_but_the_first_screen_is_collapsed():
    shown = first_screen()
    assert max(panel["gridPos"]["y"] + panel["gridPos"]["h"] for panel in shown) <= SCREEN_HEIGHT
    assert all(row.get("collapsed") and row["panels"] for row in dashboard()["panels"][len(shown) :])
    titles = {"Calls by program", "Failed calls by program", "Latency by program, 95%", "Mean batch size"}
    assert titles <= {panel["title"] for panel in shown}


def test_the_first_screen_counts_only_requests_that_compute():
    queries = " ".join(target["expr"] for panel in first_screen() for target in panel["targets"])
    (ops,) = {
        "".join(re.findall(r'op=~"(.*?)"', labels))
        for labels in re.findall(r"convserve_(?:requests_total|request_duration_seconds\w+)\{(.*?)\}", queries)
    }
    assert set(ops.split("|")) == set(OPS) - NOT_CALLS


def test_a_value_that_stands_for_no_measurement_is_explained():
    for panel in dashboard_panels():
        queries = " ".join(target["expr"] for target in panel["targets"])
        for name in re.findall(r'"(\(no [\w ]+\))"', queries):
            assert name in panel["description"], panel["title"]
        for value in re.findall(r"-\d\b", queries):
            (mapping,) = panel["fieldConfig"]["defaults"]["mappings"]
            assert f'"{mapping["options"][value]["text"]}" ({value})' in panel["description"], panel["title"]


def test_every_alert_says_what_to_do_as_the_manual_does():
    rules = {rule["alert"]: (rule["labels"]["severity"], rule["annotations"].get("action")) for rule in alert_rules()}
    assert all(action for _, action in rules.values())
    rows = ([cell.replace("`", "") for cell in row] for row in table("docs/monitoring.md", "Alert")[1:])
    assert {name: (severity, action) for name, severity, _, action in rows} == rules


def test_every_alert_is_tested_both_ways():
    cases = (case for test in read_yaml("prometheus/alerts.test.yml")["tests"] for case in test["alert_rule_test"])
    tested = {(case["alertname"], bool(case.get("exp_alerts"))) for case in cases}
    assert tested == set(itertools.product((rule["alert"] for rule in alert_rules()), (True, False)))
