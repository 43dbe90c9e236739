from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from convserve.cli.common import CommandError
from convserve.cli.main import app
from convserve.client import ConvError


@pytest.fixture
def convserve(server):
    """Runs a command, and gives what it printed, what it warned of and its error."""

    def run(*arguments, on=server):
        result = CliRunner().invoke(app, [*map(str, arguments), "--address", on.address])
        if not isinstance(result.exception, CommandError | ConvError | None):
            raise AssertionError(result.stderr) from result.exception
        return SimpleNamespace(out=result.stdout.strip(), err=result.stderr, error=str(result.exception or ""))

    return run
