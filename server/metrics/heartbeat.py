"""What a worker is doing, in memory that outlasts it. It shows a hang, and what to blame for a crash."""

from typing import NamedTuple

from convserve.server.metrics.shared_counters import Ledger

_PULSE, _ALLOWANCE, _STAGE = range(3)
_RESTING, _WORKING, _ON_TRIAL = range(3)


class Activity(NamedTuple):
    # Of the problem on this kind of machine.
    key: str
    problem: str
    # Empty between algorithms.
    algorithm_id: str
    # The tuner was trying the algorithm.
    on_trial: bool


class Recorder:
    def __init__(self, ledger: Ledger) -> None:
        self._numbers = ledger.numbers(3)
        self._activity = ledger.text(512)
        self.request_id = ledger.text(128)

    @property
    def pulse(self) -> float:
        """It changes whenever the worker begins or ends something."""
        return self._numbers[_PULSE]

    @property
    def allowance(self) -> float:
        """The seconds that the present step may take, beyond --hang-seconds."""
        return self._numbers[_ALLOWANCE]

    @property
    def activity(self) -> Activity | None:
        if self._numbers[_STAGE] == _RESTING:
            return None
        key, algorithm_id, problem = [*self._activity.read().split(" ", 2), "", ""][:3]
        return Activity(key, problem, algorithm_id, self._numbers[_STAGE] == _ON_TRIAL)

    def rest(self, allowance: float = 0.0) -> None:
        """From now on no problem is to blame."""
        numbers = self._numbers
        numbers[_STAGE], numbers[_ALLOWANCE] = _RESTING, allowance
        numbers[_PULSE] += 1

    def begin(self, key: str, problem: str, algorithm_id: str, on_trial: bool, allowance: float) -> None:
        self._activity.write(f"{key} {algorithm_id} {problem}")
        numbers = self._numbers
        numbers[_STAGE], numbers[_ALLOWANCE] = _ON_TRIAL if on_trial else _WORKING, allowance
        numbers[_PULSE] += 1
