"""Programs are ready before they take traffic, and are tuned while they serve it."""

import functools
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from convserve.client import InvalidArgumentError, TooLargeError
from tests.support.graphs import Twin, block
from tests.support.oracle import relative_error
from tests.support.servers import eventually
from tests.support.transports import TRANSPORTS, connect_by

FIRST, SECOND, WIDER = block(seed=1), block(seed=2), block(seed=3, channels=16)
SHAPE, OTHER = (1, 3, 6, 5), (2, 3, 9, 4)


def builds(server):
    return server.metric("convserve_program_builds_total")


def assert_ready(server, twin, *shapes):
    before = builds(server)
    for shape in shapes:
        twin.check(server.client.program("net"), shape)
    assert builds(server) == before


@contextmanager
def steady_load(server, x, callers=3):
    """Gives the results as they come. A call that fails, fails the test."""
    results, done = [], []

    def keep_calling(transport):
        with connect_by(transport, server.address, timeout=60) as client:
            program = client.program("net")
            while not done:
                results.append(program(x))

    with ThreadPoolExecutor(callers) as pool:
        runs = [pool.submit(keep_calling, TRANSPORTS[caller % 3]) for caller in range(callers)]
        try:
            eventually(lambda: len(results) > 20 or any(run.done() for run in runs))
            yield results
        finally:
            done.append(True)
    for run in runs:
        run.result()


@pytest.mark.slow
def test_shapes_in_use_are_ready_in_a_new_version_and_in_a_new_worker(start_server):
    server, keywords = start_server(), {"name": "net", "tuning": "off", "max_batch": 2}
    program = server.client.load_program(FIRST.graph, warm=[SHAPE], **keywords)
    assert builds(server) == 2
    assert_ready(server, FIRST, SHAPE, (2, *SHAPE[1:]))
    FIRST.check(program, OTHER)
    server.client.load_program(WIDER.graph, **keywords)
    # Once the first version has been freed, the second must still be there.
    held = server.metric("convserve_program_allocated_bytes")
    eventually(lambda: server.metric("convserve_program_allocated_bytes") < held, 5)
    assert_ready(server, WIDER, SHAPE, OTHER)

    os.kill(server.worker_pid, signal.SIGKILL)
    eventually(lambda: server.metric("convserve_worker_restarts_total") and server.metric("convserve_worker_up"))
    assert_ready(server, WIDER, SHAPE, OTHER)
    server.client.remove_program("net")
    assert not list((server.state_dir / "shapes").iterdir())


@pytest.mark.slow
def test_restart_rebuilds_what_it_can_read(start_server):
    server = start_server()
    FIRST.check(server.client.load_program(FIRST.graph, name="net", tuning="off"), OTHER)
    server.kill()
    assert_ready(server := start_server(), FIRST, OTHER)
    server.stop()
    (path,) = (server.state_dir / "shapes").iterdir()
    stored = json.loads(path.read_text())
    assert (stored["format"], [each["inputs"] for each in stored["shapes"]]) == (1, [[list(OTHER)]])
    unfit = [{"inputs": inputs, "used": time.time(), "named": True} for inputs in ([[1, 7, 3, 3]], [], [[-1, 3, 4, 4]])]
    for content in ("{", json.dumps(stored | {"format": 2}), json.dumps(stored | {"shapes": unfit})):
        path.write_text(content)
        with start_server() as server:
            assert builds(server) == 0
            FIRST.check(server.client.load_program(FIRST.graph, name="net", tuning="off"), SHAPE)


@pytest.mark.slow
def test_load_that_fails_leaves_the_earlier_version_serving(start_server, saboteur):
    server = start_server(environment=saboteur.environment, tensor_bytes="8MiB")
    program = server.client.load_program(FIRST.graph, name="net", tuning="off")
    FIRST.check(program, SHAPE)
    with pytest.raises(TooLargeError, match=r"cannot be prepared for 1x3x900x900.* tensor_bytes"):
        server.client.load_program(SECOND.graph, name="net", warm=[(1, 3, 900, 900)])
    saboteur.order(memory=2**21)
    with pytest.raises(TooLargeError, match=r"cannot be prepared for 1x3x400x400, so any earlier version goes on"):
        server.client.load_program(SECOND.graph, name="net", warm=[(1, 3, 400, 400)])
    assert server.client.program("net").info == program.info
    assert_ready(server, FIRST, SHAPE)
    assert not list((server.state_dir / "programs").glob("*.upload"))


def test_version_with_other_inputs_skips_the_shapes_that_it_cannot_take(client, load):
    name, twin = load(client, FIRST.graph, warm=[SHAPE], max_batch=1, tuning="off").name, Twin()
    twin.output(twin.op("add", twin.input(2, 1), twin.input(2, 1)))
    for warm in (None, [[(1, 2, 5), (1, 2, 5)], {"in1": (3, 2, 1), "in0": (3, 2, 7)}]):
        twin.check(client.load_program(twin.graph, name=name, warm=warm, max_batch=1), (3, 2, 7), (3, 2, 7))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"warm": SHAPE}, "give a list of shapes"),
        ({"warm": "1x3x6x5"}, "give a list of shapes"),
        ({"warm": [SHAPE[1:]]}, r"a shape in warm does not fit the program: input 'in0' has shape \(3, 6, 5\)"),
        ({"warm": [(-1, 3, 6, 5)]}, "a shape in warm does not fit"),
        ({"warm": [(1, 3, 6.5, 5)]}, "use an integer"),
        ({"warm": [{"x": SHAPE}]}, "the program takes in0, but warm names x"),
        ({"warm": [[SHAPE, SHAPE]]}, "was given 2 inputs"),
        ({"warm": [SHAPE] * 33}, "it may have 32"),
        ({"max_batch": 0}, "1 turns batching off"),
        ({"max_batch": True}, "use an integer"),
    ],
)
def test_bad_settings_are_refused(server, load, keywords, message):
    with pytest.raises(InvalidArgumentError, match=message):
        load(server.client, FIRST.graph, **keywords)


def test_default_answers_with_first_choices_and_wait_tunes_first(start_server):
    server, reports = start_server(), []
    program = server.client.load_program(FIRST.graph, name="net")
    assert program.info.tuning == "background"
    FIRST.check(program, SHAPE)
    assert server.metric("convserve_algo_cache_misses_total") >= 3
    eventually(lambda: not server.metric("convserve_program_untuned_shapes"))
    # Each layer had a first choice and then a search.
    assert (server.metric("convserve_tuning_duration_seconds_count"), server.metric("convserve_tunings_total")) == (
        6,
        3,
    )
    FIRST.check(program, SHAPE, on_stats=reports.append)
    assert reports[0].cache_hit

    FIRST.check(server.client.load_program(FIRST.graph, name="waits", tuning="wait"), OTHER)
    assert (server.metric("convserve_tuning_duration_seconds_count"), server.metric("convserve_tunings_total")) == (
        9,
        6,
    )


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.2])
def test_tuning_ends_under_steady_load_within_its_share(start_server, share):
    server, x = start_server(tuning_share=share, tuning_seconds=1), FIRST.array((1, 3, 32, 32))
    server.client.load_program(FIRST.graph, name="net", max_batch=1)
    with steady_load(server, x) as results:
        started, before = time.monotonic(), server.metric("convserve_background_seconds_total")
        if share:
            eventually(lambda: not server.metric("convserve_program_untuned_shapes"), 240)
        else:
            eventually(lambda: len(results) > 1000)
        spent, elapsed = server.metric("convserve_background_seconds_total") - before, time.monotonic() - started
        assert (server.metric("convserve_tunings_total") == 3) is bool(share)
    # The last step has had no rest yet.
    assert spent <= share * elapsed + (0.25 if share else 0.05)
    FIRST.assert_right(results[-1], x)


@pytest.mark.slow
def test_no_call_fails_or_mixes_versions_across_swaps_under_load(start_server):
    server, x, twins = start_server(), FIRST.array(SHAPE), (FIRST, WIDER, SECOND)
    server.client.load_program(FIRST.graph, name="net", max_batch=4, warm=[SHAPE])
    expected = [twin.expected(x)[0] for twin in twins]
    with steady_load(server, x, 6) as results:
        for version in (1, 2, 0, 2):
            server.client.load_program(twins[version].graph, name="net", max_batch=4)
            count = len(results)
            eventually(lambda count=count: len(results) > count + 100)
            assert relative_error(results[-1], expected[version]) < 1e-4
    assert all(min(relative_error(y, each) for each in expected) < 1e-4 for y in results)
    assert server.metric("convserve_program_requests_total") == server.metric(
        "convserve_program_requests_total", code="OK"
    )
    assert len({int(np.argmin([relative_error(y, each) for each in expected])) for y in results}) == 3


@pytest.mark.slow
def test_full_cache_keeps_the_named_and_the_latest_shapes(start_server):
    server, keywords = start_server(program_shapes=2), {"name": "net", "tuning": "off", "max_batch": 1}
    program, shapes = server.client.load_program(FIRST.graph, **keywords), [(1, 3, 6, size) for size in range(6, 10)]
    for shape in shapes:
        FIRST.check(program, shape)
    before = builds(server)
    server.client.load_program(SECOND.graph, **keywords)
    assert builds(server) == before + 2
    assert_ready(server, SECOND, *shapes[2:])
    server.stop()
    assert_ready(server := start_server(program_shapes=2), SECOND, *shapes[2:])


@pytest.mark.slow
def test_new_version_is_loaded_though_an_unnamed_shape_does_not_fit_twice(start_server, saboteur):
    server, large = start_server(environment=saboteur.environment), (1, 3, 300, 300)
    FIRST.check(server.client.load_program(FIRST.graph, name="net", tuning="off"), large)
    saboteur.order(memory=1.5 * server.metric("convserve_device_allocated_bytes"))
    SECOND.check(server.client.load_program(SECOND.graph, name="net", tuning="off"), large)


@pytest.mark.slow
def test_preparing_keeps_its_share_beside_long_calls(start_server, saboteur, engine):
    if engine != "cpu":
        pytest.skip("a GPU replays its graph, and so never meets the planted lag")
    server, deep = start_server(environment=saboteur.environment), Twin(seed=9)
    deep.output(
        functools.reduce(
            lambda x, _: deep.op("sigmoid", deep.layer("conv", x, (3, 3, 1, 1))), range(300), deep.input(3)
        )
    )
    deep.check(server.client.load_program(deep.graph, name="first", tuning="off"), SHAPE)
    x = FIRST.array((3, *SHAPE[1:]))
    server.client.load_program(FIRST.graph, name="net", tuning="off", max_batch=1)(x)
    saboteur.order(fault="lag", batch=3)
    with steady_load(server, x) as results:
        # Counted in the long calls that end meanwhile. At a millisecond a turn, there would be over a hundred.
        before = len(results)
        server.client.load_program(deep.graph, name="second", tuning="off", max_batch=1, warm=[SHAPE])
        server.client.load_program(deep.graph, name="third", tuning="off", max_batch=2)(deep.array(SHAPE))
        assert len(results) - before < 40
