"""Log lines with named fields, as text or JSON, on standard error."""

import json
import logging
import re
import time
from datetime import UTC, datetime
from typing import Any

FORMATS = ("text", "json")

_BARE = re.compile(r"[\w.:/+-]+", re.ASCII)
# Fields that every line of this process has.
_process_fields: dict[str, object] = {}


def configure(level: str, log_format: str, **process_fields: object) -> None:
    _process_fields.clear()
    _process_fields.update(process_fields)
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("convserve").setLevel(level.upper())


def format_line(level: int, message: str, **values: object) -> str:
    """Formats a line as configured, for a caller that must bypass the handler and its lock."""
    record = logging.makeLogRecord({"levelname": logging.getLevelName(level), "msg": message, **fields(**values)})
    return logging.root.handlers[0].format(record)


def fields(**values: object) -> dict[str, object]:
    """For a logging call's `extra`. Empty values are left out."""
    return {"fields": {name: value for name, value in values.items() if value not in (None, "")}}


class RateLimiter:
    """Limits log lines, so that a flood of failing requests does not fill a disk."""

    def __init__(self, per_second: int) -> None:
        self._per_second = per_second
        self._second = self._count = self._skipped = 0

    def take(self) -> int | None:
        """Returns None if this line should be skipped, and else how many were skipped before it."""
        if (second := int(time.monotonic())) != self._second:
            self._second, self._count = second, 0
        self._count += 1
        if self._count > self._per_second:
            self._skipped += 1
            return None
        skipped, self._skipped = self._skipped, 0
        return skipped


def _fields_of(record: logging.LogRecord) -> dict[str, Any]:
    return {**_process_fields, **getattr(record, "fields", {})}


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        named = (
            f"{name}={value if _BARE.fullmatch(str(value)) else json.dumps(str(value))}"
            for name, value in _fields_of(record).items()
        )
        return " ".join([self.formatTime(record), record.levelname, record.message, *named])


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": moment, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | _fields_of(record), default=str)
