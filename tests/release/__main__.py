"""Records this checkout as a release. See README.md in this folder."""

import sys
import tempfile
from importlib import metadata

from prometheus_client.parser import text_string_to_metric_families

from tests.release import contents, surface
from tests.release.write_state import write_state
from tests.support.servers import Server, eventually, run_command

folder = contents.HERE / metadata.version("convserve")
if folder.exists():
    sys.exit(f"{folder} exists, and a release's record never changes; raise the version and install again")
write_state(folder / "state")
run_command("cache", "export", folder / "cache-export.json", "--state-dir", folder / "state", check=True)
with tempfile.TemporaryDirectory() as state, Server(state, engine="cpu") as server:
    contents.check_cached_problems(server.client)
    server.client.load_program(contents.network(0), name="any", tuning="off")(contents.network_input(0))
    # A metric shows its labels only once it has a sample.
    eventually(lambda: all(family.samples for family in text_string_to_metric_families(server.metrics_page())))
    facts = {*surface.sdk(), *surface.commands(), *surface.protocol(), *surface.metrics(server.metrics_page())}
(folder / "surface.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))
