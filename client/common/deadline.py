"""The deadline of one call, which covers all its attempts."""

import time
from typing import NamedTuple


class Deadline(NamedTuple):
    timeout: float | None = None
    # On the clock of time.monotonic().
    expires_at: float | None = None

    @staticmethod
    def after(timeout: float | None) -> "Deadline":
        return _NEVER if timeout is None else Deadline(timeout, time.monotonic() + timeout)

    def remaining(self) -> float | None:
        return None if self.expires_at is None else max(self.expires_at - time.monotonic(), 1e-9)


_NEVER = Deadline()
