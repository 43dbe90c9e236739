"""The time that one call has, over all its attempts."""

import time
from typing import NamedTuple


class Deadline(NamedTuple):
    timeout: float | None = None
    # By time.monotonic().
    moment: float | None = None

    @staticmethod
    def after(timeout: float | None) -> "Deadline":
        return _NEVER if timeout is None else Deadline(timeout, time.monotonic() + timeout)

    def left(self) -> float | None:
        return None if self.moment is None else max(self.moment - time.monotonic(), 1e-9)


_NEVER = Deadline()
