"""The tuner and the algorithm cache, seen through a server."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from convserve.client import DeadlineExceededError, InvalidArgumentError, NoAlgorithmError, OverloadedError, connect
from convserve.server.signature import digest
from tests.support.oracle import OPS, Case
from tests.support.servers import eventually, frozen

CASE = Case((2, 8, 20, 20), (8, 8, 3, 3), padding=1)
# Its candidates take a CPU a few seconds in all.
SLOW = ("forward", (32, 64, 56, 56), (64, 64, 3, 3))


def stats_of(client, case=CASE, op="forward", **keywords):
    reports = []
    case.check(client, op, on_stats=reports.append, **keywords)
    return reports[0]


def entry_files(server):
    return sorted((server.state_dir / "algorithms").glob("*.json"))


def test_miss_then_hit_in_stats_and_metrics(start_server):
    server = start_server()
    first, second = stats_of(server.client), stats_of(server.client)
    assert (first.cache_hit, second.cache_hit, second.algorithm) == (False, True, first.algorithm)
    assert first.tuning_seconds > 0 == second.tuning_seconds
    with pytest.raises(InvalidArgumentError):
        stats_of(server.client, algo="unlisted")
    eventually(lambda: server.metric("convserve_request_duration_seconds_count", op="forward") == 3)
    counts = [server.metric(f"convserve_{name}_total") for name in ("algo_cache_hits", "algo_cache_misses", "tunings")]
    assert counts == [1, 2, 1]
    codes = [server.metric("convserve_requests_total", op="forward", code=code) for code in ("OK", "INVALID_ARGUMENT")]
    assert codes == [2, 1]


def test_warm_requests_build_and_allocate_nothing(start_server):
    server = start_server()
    case = replace(CASE, dtype="complex64", flip=True)

    def work_then_count():
        for op in OPS:
            case.check(server.client, op)
        server.client.put(case.operands()[0]).free()
        return [server.metric(f"convserve_{name}_total") for name in ("plans_built", "device_allocations")]

    assert work_then_count() == work_then_count() == work_then_count()


def test_concurrent_misses_tune_once(start_server):
    server = start_server()
    with ThreadPoolExecutor(8) as pool:
        reports = list(pool.map(lambda _: stats_of(server.client), range(8)))
    assert len({report.algorithm_id for report in reports}) == 1
    assert server.metric("convserve_tunings_total") == 1


@pytest.mark.slow
def test_cached_requests_are_served_between_trials(start_server):
    server = start_server(tuning_seconds=20)
    stats_of(server.client)
    with ThreadPoolExecutor(1) as pool:
        tuning = pool.submit(server.client.tune, *SLOW, chosen_only=True)
        eventually(lambda: server.metric("convserve_algo_cache_misses_total") == 2)
        assert stats_of(server.client).cache_hit
        assert server.metric("convserve_tunings_total") == 1
        assert tuning.result()[0].chosen


def test_tuning_goes_on_after_its_request_times_out(start_server):
    server = start_server(tuning_seconds=2)
    server.client.info()
    with pytest.raises(DeadlineExceededError):
        server.client.tune(*SLOW, timeout=0.15)
    eventually(lambda: server.metric("convserve_tunings_total") == 1)
    assert server.metric("convserve_requests_total", op="tune", code="DEADLINE_EXCEEDED") == 1


@pytest.mark.slow
def test_full_queue_is_overload_but_tensors_can_be_freed(start_server):
    server = start_server(queue_length=1, tuning_seconds=2)
    with ThreadPoolExecutor(1) as pool:
        resident = server.client.put([1.0])
        # The worker is stopped, since a GPU could finish the search before the second call comes.
        with connect(server.address, retry_seconds=0, shared_memory=False) as hasty, frozen(server.worker_pid):
            tuning = pool.submit(server.client.tune, *SLOW)
            eventually(lambda: server.metric("convserve_queue_depth"))
            with pytest.raises(OverloadedError, match="queue_length"):
                stats_of(hasty)
        resident.free()
        assert server.client.info().resident_bytes == 0
        # This one waits its turn.
        stats_of(server.client)
        tuning.result()


def test_with_no_time_the_first_candidate_that_passes_is_served(start_server):
    first, *others = CASE.tune(start_server(tuning_seconds=0).client, "forward")
    assert (first.chosen, first.rejection) == (True, None)
    assert all(other.rejection for other in others)
    assert any("time would run out" in other.rejection for other in others)


def test_ranking_reports_every_candidate_and_decides_what_is_served(start_server):
    server = start_server(tuning_seconds=3)
    case = replace(CASE, policy={"precision": "direct"})
    ranking = case.tune(server.client, "forward")
    usable = [candidate for candidate in ranking if candidate.rejection is None]
    assert ranking[: len(usable)] == sorted(usable, key=lambda candidate: candidate.seconds)
    assert len(usable) >= 2
    assert all(0 < each.error < 1e-5 and each.workspace_bytes is not None for each in usable)
    assert [candidate.chosen for candidate in ranking] == [True] + [False] * (len(ranking) - 1)
    fft = next(candidate for candidate in ranking if candidate.notes in (("fft",), ("fft", "spreads-nan")))
    assert fft.rejection == f"precision direct forbids {', '.join(fft.notes)}"

    served = stats_of(server.client, case)
    assert (served.cache_hit, served.algorithm_id) == (True, ranking[0].algorithm_id)
    assert case.tune(server.client, "forward") == ranking
    assert server.metric("convserve_tunings_total") == 1
    with pytest.raises(InvalidArgumentError, match="precision direct forbids fft"):
        stats_of(server.client, case, algo=fft)


def test_pin_from_another_problem_is_refused(client):
    pin = replace(CASE, flip=True).tune(client, "forward")[0]
    with pytest.raises(InvalidArgumentError, match="does not list it"):
        stats_of(client, algo=pin)


def test_workspace_limit_of_a_request(client):
    ranking = replace(CASE, policy={"workspace_limit": 20_000}).tune(client, "forward")
    assert all(each.workspace_bytes <= 20_000 for each in ranking if not each.rejection)
    stats_of(client, workspace_limit=20_000)
    with pytest.raises(NoAlgorithmError, match=r"workspace_limit is 0 bytes, and the leanest algorithm needs \d+"):
        stats_of(client, replace(CASE, flip=True), workspace_limit=0)


def test_tuning_off_and_background(start_server):
    server = start_server()
    untuned = [stats_of(server.client, tuning="off") for _ in range(2)]
    assert [report.cache_hit for report in untuned] == [False, True]
    assert server.metric("convserve_tunings_total") == 0

    assert stats_of(server.client, tuning="background").algorithm_id == untuned[0].algorithm_id
    eventually(lambda: server.metric("convserve_tunings_total") == 1)
    tuned = stats_of(server.client)
    assert tuned.cache_hit
    assert stats_of(server.client, tuning="off").algorithm_id == tuned.algorithm_id


def test_deterministic_bits_do_not_depend_on_transport_timing_or_cache(start_server, tmp_path):
    case = Case((8, 16, 24, 24), (16, 16, 3, 3), padding=1, policy={"deterministic": True})
    x, w, dy = operands = case.operands()
    results = set()
    for name, budget, shared_bytes in (("first", 0, 0), ("second", 1, "1GiB")):
        client = start_server(tmp_path / name, tuning_seconds=budget, shared_bytes=shared_bytes).client
        chosen = [each for each in case.tune(client, "wgrad") if each.chosen]
        assert [stats_of(client, case, "wgrad").algorithm_id] == [each.algorithm_id for each in chosen]
        results.add(case.check(client, "wgrad", operands).tobytes())
        results.add(client.wgrad(client.put(dy), client.put(x), w.shape, **case.keywords).tobytes())
    assert len(results) == 1


@pytest.mark.slow
def test_cache_survives_kill_9_and_is_shared(start_server):
    first, beside = start_server(), start_server()
    chosen = [stats_of(first.client, op=op).algorithm_id for op in OPS]
    first.kill()
    for server in (beside, start_server()):
        assert [stats_of(server.client, op=op).algorithm_id for op in OPS] == chosen
        assert server.metric("convserve_tunings_total") == 0


def test_restart_rebuilds_the_latest_used_plans_before_it_listens(start_server):
    with start_server() as server:
        for op in OPS:
            stats_of(server.client, op=op)
    server, built = start_server(preload_plans=2), {}
    for op in OPS:
        before = server.metric("convserve_plans_built_total")
        assert stats_of(server.client, op=op).cache_hit
        built[op] = server.metric("convserve_plans_built_total") - before
    assert built == {"forward": 1, "dgrad": 0, "wgrad": 0}


def resealed(data):
    return json.dumps({**data, "checksum": digest({"signature": data["signature"], "trials": data["trials"]})})


def with_recipe(data, recipe):
    return {**data, "trials": [{**data["trials"][0], "recipe": recipe}]}


DAMAGES = [
    lambda text: "",
    lambda text: text[: len(text) // 2],
    lambda text: "\0" * len(text),
    lambda text: "[" * 100_000,
    lambda text: "null",
    lambda text: json.dumps({**json.loads(text), "format": 2}),
    lambda text: json.dumps(with_recipe(json.loads(text), {})),
    lambda text: resealed(with_recipe(json.loads(text), {"rewrites": [], "kernel": {"engine": 10**6, "knobs": []}})),
    lambda text: resealed({**json.loads(text), "trials": []}),
    lambda text: resealed(json.loads(text.replace('"fingerprint":"', '"fingerprint":"another GPU '))),
]


@pytest.mark.slow
def test_damaged_entries_are_misses_and_get_mended(start_server):
    cases = [Case((1, 2, 5 + index), (2, 2, 3)) for index in range(len(DAMAGES))]
    with start_server(tuning_seconds=0) as server:
        for case in cases:
            stats_of(server.client, case)
    for path, damage in zip(entry_files(server), DAMAGES, strict=True):
        path.write_text(damage(path.read_text()))
    for hit in (False, True):
        with start_server(tuning_seconds=0) as server:
            assert [stats_of(server.client, case).cache_hit for case in cases] == [hit] * len(cases)


def test_cache_is_bounded_even_below_one_requests_needs(start_server):
    server = start_server(cache_entries=2, tuning_seconds=0)
    x, w, dy = CASE.operands()
    assert all(each is not None for each in server.client.backward(dy, x, w, padding=1))
    assert len(entry_files(server)) == 2
    assert not stats_of(server.client, op="dgrad").cache_hit


def test_unusable_state_folder_does_not_stop_serving(start_server, tmp_path):
    (tmp_path / "file").touch()
    client = start_server(tmp_path / "file").client
    assert [stats_of(client).cache_hit for _ in range(2)] == [False, True]
