"""Nothing leaves the public surface of a release."""

from contextlib import suppress

import pytest

from tests.release import surface
from tests.release.contents import HERE, RELEASES, network, network_input
from tests.support.servers import eventually


def released(release, kind):
    facts = {line for line in (HERE / release / "surface.txt").read_text().splitlines() if line.startswith(f"{kind} ")}
    assert facts
    return facts


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("kind", "facts"), [("sdk", surface.sdk), ("command", surface.commands), ("proto", surface.protocol)]
)
def test_interfaces(release, kind, facts):
    assert surface.broken(released(release, kind), set(facts())) == []


@pytest.mark.parametrize("release", RELEASES)
def test_metrics(server, load, release):
    def broken():
        return surface.broken(released(release, "metric"), set(surface.metrics(server.metrics_page())))

    # A metric has no label until it has a sample, which takes a call of a program, or a reading of the device's load.
    load(server.client, network(0), tuning="off")(network_input(0))
    with suppress(AssertionError):
        eventually(lambda: not broken())
    assert broken() == []


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda x, w, mode="full", more=0, *, extra=None: None, True),
        (lambda x, w=None, mode="full": None, True),
        (lambda x, w, mode="full", *, extra: None, False),
        (lambda x, w, mode="same": None, False),
        (lambda x, w, *, mode="full": None, False),
        (lambda w, x, mode="full": None, False),
        (lambda x, w: None, False),
    ],
)
def test_only_additions_pass(changed, is_compatible):
    before, after = (set(surface.member("f", each)) for each in (lambda x, w, mode="full": None, changed))
    assert (surface.broken(before, after) == []) == is_compatible
