"""What a worker is doing, in shared memory. From it the supervisor sees a hang, and what to blame for a crash."""

from typing import NamedTuple

from convserve.server.metrics.shared_counters import CounterBlock, SharedText

_BEAT, _ALLOWANCE, _STAGE = range(3)
_IDLE, _WORKING, _TRIAL = range(3)


class Activity(NamedTuple):
    # Identifies the problem on this kind of machine.
    key: str
    problem: str
    # Empty between algorithms.
    algorithm_id: str
    # Whether the tuner was trying the algorithm out.
    is_trial: bool


class WorkerHeartbeat:
    def __init__(self, block: CounterBlock) -> None:
        self._numbers = block.numbers(3)
        self._activity = SharedText(block, 512)
        self.request_id = SharedText(block, 128)

    @property
    def beat(self) -> float:
        """A number that changes whenever the worker begins or ends something."""
        return self._numbers[_BEAT]

    @property
    def allowance(self) -> float:
        """The seconds that the present step may take, beyond --hang-seconds."""
        return self._numbers[_ALLOWANCE]

    @property
    def activity(self) -> Activity | None:
        if self._numbers[_STAGE] == _IDLE:
            return None
        key, algorithm_id, problem = [*self._activity.read().split(" ", 2), "", ""][:3]
        return Activity(key, problem, algorithm_id, self._numbers[_STAGE] == _TRIAL)

    def idle(self, allowance: float = 0.0) -> None:
        """Notes that no problem is running, so that none is blamed for a crash."""
        numbers = self._numbers
        numbers[_STAGE], numbers[_ALLOWANCE] = _IDLE, allowance
        numbers[_BEAT] += 1

    def begin(self, key: str, problem: str, algorithm_id: str, is_trial: bool, allowance: float) -> None:
        self._activity.write(f"{key} {algorithm_id} {problem}")
        numbers = self._numbers
        numbers[_STAGE], numbers[_ALLOWANCE] = _TRIAL if is_trial else _WORKING, allowance
        numbers[_BEAT] += 1
