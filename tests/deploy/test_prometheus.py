"""The dashboard and the alert rules, against a real Prometheus that scrapes a real server."""

import math
import os
import re
import shutil
import signal
import time

import grpc
import numpy as np
import pytest

from convserve.client import Graph, InvalidArgumentError, UnauthenticatedError, connect
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.protos.v1.convserve_pb2_grpc import ProgramServiceStub
from tests.deploy.files import alert_rules, dashboard_panels
from tests.deploy.prometheus import legend, promtool, scraping, variable
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="prometheus and promtool are not installed"
)

TOKEN, OTHER_TOKEN = "a-token-for-this-test", "a-token-for-another-identity"
# Room for one small job of each identity.
JOB_BYTES = 100_000
BAD_ITEMS = 5
LOAD_ROUNDS = 30
# What the headline panels give in place of a measurement.
NO_CALLS, NO_SERVER = -1, -2


def load_program(client, name):
    graph = Graph("float32")
    graph.output("y", graph.conv(graph.input("x", channels=4, spatial_axes=2), np.ones((8, 4, 3, 3))))
    return client.load_program(graph, name=name)


def poll(client):
    for _ in range(LOAD_ROUNDS):
        client.jobs()
        client.info()


def call_programs(server, good, flaky):
    """16 calls one after another, of which 4 fail. The other 12 have 2 samples each."""
    for _ in range(10):
        good(np.ones((2, 4, 8, 8), "f4"))
    for _ in range(2):
        flaky(np.ones((2, 4, 8, 8), "f4"))
    # The SDK would refuse a call with no input before sending it.
    with grpc.insecure_channel(server.address) as channel:
        request, metadata = pb.RunProgramRequest(name=flaky.name), [("authorization", f"Bearer {TOKEN}")]
        for _ in range(4):
            with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                ProgramServiceStub(channel).RunProgram(request, metadata=metadata, timeout=30)


def run_job(client, channels, items):
    """Its filter takes 3 channels."""
    job = client.submit("forward", [np.ones((1, channels, 9), "f4")] * items, np.ones((2, 3, 3), "f4"))
    job.wait()
    return job


def put_under_load(server):
    """New and known shapes over both transports, resident tensors, and two kinds of failure."""
    w = np.ones((8, 4, 3, 3), "f4")
    with connect(server.address, token=TOKEN, shared_memory=False) as remote, connect(server.address) as stranger:
        for number in range(LOAD_ROUNDS):
            client, x = (server.client, remote)[number % 2], np.ones((2, 4, 16, 16 + number % 3), "f4")
            with client.put(w) as weights:
                y = client.forward(x, weights, padding=1)
            client.backward(y, x, w, padding=1)
            client.softmax(y, axis=1)
            with pytest.raises(InvalidArgumentError):
                client.forward(x, w, algo="unknown")
            with pytest.raises(UnauthenticatedError):
                stranger.info()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has watched one server from its start until after its end."""
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "tokens").write_text(f"test {TOKEN}\nother {OTHER_TOKEN}\n")
    flags = {"engine": "cpu", "tuning_seconds": 0.05, "token_file": folder / "tokens", "job_bytes": JOB_BYTES}
    started = time.time()
    with (
        Server(folder / "state", credentials={"token": TOKEN}, **flags) as server,
        scraping(server, folder / "prometheus") as prometheus,
    ):
        prometheus.periods["no target"] = started - 60, started
        with prometheus.period("idle"):
            prometheus.await_rules()
        assert server.metric("convserve_requests_total") == 0
        with prometheus.period("polling"):
            programs = [load_program(server.client, name) for name in ("good", "flaky")]
            poll(server.client)
        with prometheus.period("busy"):
            with prometheus.period("calls"):
                call_programs(server, *programs)
                poll(server.client)
            with prometheus.period("bad job"):
                bad = run_job(server.client, 2, BAD_ITEMS)
                assert bad.status().failed == BAD_ITEMS
                prometheus.await_rules()
            with prometheus.period("good job"), connect(server.address, token=OTHER_TOKEN) as other:
                good = run_job(other, 3, 2)
                assert good.status().failed == 0
                eventually(lambda: server.metric("convserve_job_stored_bytes") == stored_bytes(bad, good))
                prometheus.await_rules()
                prometheus.stored_bytes = stored_bytes(bad, good)
            os.kill(server.worker_pid, signal.SIGKILL)
            eventually(lambda: server.metric("convserve_worker_restarts_total") and server.metric("convserve_serving"))
            put_under_load(server)
            eventually(lambda: "convserve_device_utilization_ratio{" in server.metrics_page())
            prometheus.await_rules()
        prometheus.page = server.metrics_page()
        with prometheus.period("just stopped", up=(1, 0)):
            programs[0](np.ones((2, 4, 8, 8), "f4"))
            prometheus.await_scrape()
            server.stop()
        with prometheus.period("long stopped", up=(0, 0)):
            time.sleep(1)
        yield prometheus


def stored_bytes(*jobs):
    return sum(job.status().stored_bytes for job in jobs)


def selectors_in(expression):
    return re.findall(r"\b(?:convserve_\w+|up\b)(?:\{[^}]*\})?", expression)


def unknown_names(prometheus, expression):
    """A result does not show these: `or` hides a selector that matches nothing, and `by` takes any label."""
    found = {
        selector: prometheus.query(selector, prometheus.periods["busy"][1]) for selector in selectors_in(expression)
    }
    labels = {label for series in found.values() for each, _ in series for label in each}
    lists = re.findall(r"\b(?:by|without|on|ignoring|group_left|group_right) ?\(([^)]*)\)", expression)
    return {selector for selector, series in found.items() if not series} | (
        set(re.findall(r"\w+", " ".join(lists))) - labels
    )


def test_the_configuration_and_the_rules_are_valid():
    assert f"{len(alert_rules())} rules found" in promtool("check", "config", "prometheus.yml")
    promtool("check", "rules", "--lint=all", "--lint-fatal", "alerts.yml")


def test_the_rules_pass_their_unit_tests():
    promtool("test", "rules", "alerts.test.yml")


@pytest.mark.slow
def test_promtool_accepts_the_metrics(prometheus):
    assert 'code="UNAUTHENTICATED"' in prometheus.page
    promtool("check", "metrics", input=prometheus.page)


@pytest.mark.slow
def test_the_instance_variable_lists_servers_that_are_down(prometheus):
    query = prometheus.filled_in(variable("instance")["query"], "long stopped")
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
    start, end = prometheus.periods["long stopped"]
    listed = prometheus.get(f"label/{label}/values", start=start, end=end, **{"match[]": selector})
    assert set(listed) == {prometheus.instance, prometheus.silent_instance}


@pytest.mark.slow
@pytest.mark.parametrize("period", ["no target", "idle", "polling", "busy", "just stopped", "long stopped"])
def test_every_dashboard_query_returns_data(prometheus, period):
    for instance in (prometheus.instance, prometheus.silent_instance, variable("instance")["allValue"]):
        for panel in dashboard_panels():
            for target in panel["targets"]:
                series = prometheus.answer(target, period, instance)
                assert series, panel["title"]
                assert all(math.isfinite(value) for _, value in series), panel["title"]
                assert len({legend(target, labels) for labels, _ in series}) == len(series), panel["title"]


@pytest.mark.slow
def test_under_load_every_panel_shows_measurements(prometheus):
    for panel in dashboard_panels():
        for target in panel["targets"]:
            assert not unknown_names(prometheus, prometheus.filled_in(target["expr"], "busy")), panel["title"]
            for labels, value in prometheus.answer(target, "busy"):
                assert value >= 0, panel["title"]
                assert not any(each.startswith("(no ") for each in labels.values()), panel["title"]


@pytest.mark.slow
@pytest.mark.parametrize(("period", "instance"), [("long stopped", None), ("no target", None), ("busy", "another")])
def test_without_a_server_no_panel_shows_a_measurement(prometheus, period, instance):
    has_target = period == "long stopped"
    headlines = {title: {"": NO_SERVER} for title in ("Failed calls", "Latency, 95%", "Job storage")}
    headlines["Down"] = {"servers": 1 if has_target else NO_SERVER, "devices": NO_SERVER}
    for panel in dashboard_panels():
        title = panel["title"]
        if title in headlines:
            assert prometheus.shown(title, period, instance) == headlines[title]
            continue
        for target in panel["targets"]:
            ((labels, value),) = prometheus.answer(target, period, instance)
            assert value == 0, title
            if not labels:
                assert "no server" in panel["description"] or title == "Serving", title
                assert panel["fieldConfig"]["defaults"]["unit"] not in ("s", "percentunit"), title
            elif not (title == "Health" and has_target):
                assert "(no server)" in labels.values(), title


@pytest.mark.slow
def test_a_stop_shows_at_once_although_the_last_calls_succeeded(prometheus):
    assert prometheus.shown("Calls", "just stopped")[""] > 0
    assert prometheus.shown("Serving", "just stopped") == {"": 0}
    for title in ("Failed calls", "Latency, 95%"):
        assert prometheus.shown(title, "just stopped") == {"": NO_SERVER}


@pytest.mark.slow
def test_one_server_down_shows_beside_one_that_serves(prometheus):
    everyone = variable("instance")["allValue"]
    assert prometheus.shown("Serving", "calls", everyone) == {"": 1}
    assert prometheus.shown("Down", "calls", everyone) == {"servers": 1, "devices": 0}
    assert prometheus.shown("Down", "calls") == {"servers": 0, "devices": 0}
    assert prometheus.shown("Health", "calls", everyone)[f"{prometheus.silent_instance} serving"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("period", ["idle", "polling"])
def test_polling_and_loading_programs_are_not_calls(prometheus, period):
    assert prometheus.shown("Serving", period) == {"": 1}
    assert prometheus.shown("Calls", period) == {"": 0}
    assert prometheus.shown("Failed calls", period) == prometheus.shown("Latency, 95%", period) == {"": NO_CALLS}
    assert prometheus.shown("Latency of calls", period) == {"(no calls)": 0}
    assert prometheus.shown("Failures by reason", period) == {"(no failures)": 0}
    others = {"put_program", "list_jobs", "info"} if period == "polling" else {"(no requests)"}
    assert others <= prometheus.shown("Latency by operation, 95%", period).keys()


@pytest.mark.slow
def test_the_first_screen_agrees_with_the_calls_that_were_made(prometheus):
    seconds = prometheus.seconds("calls")
    expected = {
        "Calls": {"": 16 / seconds},
        "Calls by operation": {"run_program": 16 / seconds},
        "Calls by program": {"good": 10 / seconds, "flaky": 6 / seconds},
        "Samples by program": {"good": 20 / seconds, "flaky": 4 / seconds},
        # These are the server's first failures, so their series are new.
        "Failed calls": {"": 4 / 16},
        "Failed calls by program": {"flaky": 4 / 6},
        "Failures by reason": {"INVALID_ARGUMENT": 4 / seconds},
        "Mean batch size": {f"{prometheus.instance} device 0": 2},
    }
    for title, values in expected.items():
        assert prometheus.shown(title, "calls") == pytest.approx(values, rel=0.01), title
    latencies = prometheus.shown("Latency by program, 95%", "calls")
    assert latencies.keys() == {"good", "flaky"}
    # A percentile can be as high as the top of its bucket, which is at most 3 times the bottom.
    assert all(0 < each < 3 * seconds for each in latencies.values())


@pytest.mark.slow
def test_failures_from_before_the_window_do_not_count(prometheus):
    assert prometheus.shown("Failed calls by program", "good job") == {"(no failures)": 0}
    assert prometheus.shown("Failed items", "good job") == {"": 0}


@pytest.mark.slow
def test_a_job_whose_items_all_fail_shows_and_raises_an_alert(prometheus):
    assert prometheus.shown("Failed items", "bad job")[""] == pytest.approx(BAD_ITEMS, rel=0.01)
    assert not prometheus.alerts("idle")
    assert prometheus.alerts("bad job")["ConvserveJobItemsFailed"]["alertstate"] == "firing"


@pytest.mark.slow
def test_job_storage_is_the_total_of_all_identities_against_the_limit_of_one(prometheus):
    assert prometheus.stored_bytes > JOB_BYTES
    assert prometheus.shown("Job storage", "good job")[""] == pytest.approx(prometheus.stored_bytes / JOB_BYTES)
    assert "ConvserveJobBytesNearLimit" not in prometheus.alerts("bad job")
    assert prometheus.alerts("good job")["ConvserveJobBytesNearLimit"]["alertstate"] == "pending"


@pytest.mark.slow
def test_the_dashboard_shows_every_metric(prometheus):
    queries = " ".join(target["expr"] for panel in dashboard_panels() for target in panel["targets"])
    shown = {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"convserve_\w+", queries)}
    assert shown == set(re.findall(r"# TYPE (\w+)", prometheus.page))


@pytest.mark.slow
def test_every_rule_has_the_metrics_and_labels_that_it_names(prometheus):
    for rule in alert_rules():
        assert not unknown_names(prometheus, rule["expr"]), rule["alert"]
        if not rule["expr"].startswith("absent("):
            # With `bool`, a comparison keeps the series that it would drop.
            series = prometheus.query(re.sub(r" (==|>=|>) ", r" \1 bool ", rule["expr"]), prometheus.periods["busy"][1])
            assert series, rule["alert"]
            named = set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]))
            assert all(named <= labels.keys() for labels, _ in series), rule["alert"]


@pytest.mark.slow
def test_what_happened_raises_its_alerts_and_no_others(prometheus):
    alerts = prometheus.alerts("busy")
    firing = {name for name, labels in alerts.items() if labels["alertstate"] == "firing"}
    assert firing == {"ConvserveWorkerRestarted", "ConvserveAuthenticationFailures", "ConvserveJobItemsFailed"}
    assert alerts["ConvserveWorkerRestarted"]["cause"] == "killed"
