"""When a job's tasks rest."""

import pytest

from convserve.server.runtime.job_throttle import JobThrottle


def test_a_new_job_rests_only_once_a_request_has_come_beside_it():
    throttle = JobThrottle()
    throttle.last_request = 99.9
    throttle.note_waiting(100.0)
    throttle.note_turn(100.0, 100.1)
    assert throttle.seconds_until_turn(100.1) == 0
    throttle.last_request = 100.1
    assert throttle.seconds_until_turn(100.1) == pytest.approx(0.2, abs=0.003)


@pytest.mark.parametrize(("ran", "gap", "rest"), [(0.1, 0.05, 0.15), (1.0, 1.0, 1.0)])
def test_a_gap_between_its_tasks_cancels_no_rest(ran, gap, rest):
    throttle = JobThrottle()
    throttle.note_waiting(100.0)
    throttle.note_turn(100.0, 100.0 + ran)
    throttle.last_request = now = 100.0 + ran + gap
    throttle.note_waiting(now)
    assert throttle.seconds_until_turn(now) == pytest.approx(rest, abs=0.003)
