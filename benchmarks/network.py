"""Seven whole networks on the device, in float16, against torch.compile."""

import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import compiled_peer, report, servers, timing
from convserve.client import Client, Program, Stats, connect

_TURNS, _REPLAYS = 5, 20
# Every layer rounds its result, on both sides. Past this, ours may err at most twice as much as the peer.
_TOLERANCE, _PEER_TOLERANCE = 1e-2, 0.2
_HEADINGS = ("network", "batch", "convserve", "torch.compile", "ratio", "error", "its error", "tuning, s")


class _Case(NamedTuple):
    name: str
    batch: int
    folder: Path
    peer: Connection


def main(arguments: list[str]) -> None:
    parser = report.options("network", __doc__)
    parser.add_argument("--only", type=report.regex, default="", help="a pattern of 'NETWORK BATCH'")
    parser.add_argument(
        "--tuners", type=int, default=1, help="servers that tune at once; more finish sooner, but worse"
    )
    parser.add_argument("--state-dir", type=Path, help="to keep the tuning for another run")
    given = parser.parse_args(arguments)
    report.require_gpu()
    listed = ((name, batch) for name, each in compiled_peer.NETWORKS.items() for batch in (1, each.large_batch))
    chosen = [(name, batch) for name, batch in listed if re.search(given.only, f"{name} {batch}")]
    if not chosen:
        parser.error(f"--only matches none of {', '.join(compiled_peer.NETWORKS)}")
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        state, cases = given.state_dir or folder / "state", _start_peers(running, chosen, folder)
        with ThreadPoolExecutor(given.tuners) as tuners:
            first_calls = list(tuners.map(lambda case: _tune(case, state), cases))
        server = running.enter_context(servers.convserve(engine="cudnn", state_dir=state))
        info = (client := running.enter_context(connect(server.address))).info()
        rows = [[*_measure(client, case), seconds] for case, seconds in zip(cases, first_calls, strict=True)]
    machine, ratios = report.machine(info.device, info.versions.items()), [row[4] for row in rows]
    report.print_table(f"Median microseconds on the device, float16. {machine}", _HEADINGS, rows)
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
    report.save(given.json, {"machine": machine, "rows": rows})


def _start_peers(running: ExitStack, chosen: list[tuple[str, int]], folder: Path) -> list[_Case]:
    """They compile side by side, and are all idle before anything of ours starts."""
    spawn, cases = multiprocessing.get_context("spawn"), []
    shared = spawn.Lock(), spawn.Barrier(len(chosen))
    for number, (name, batch) in enumerate(chosen):
        (own := folder / str(number)).mkdir()
        ours, theirs = spawn.Pipe()
        process = spawn.Process(target=compiled_peer.serve, args=(name, batch, own, theirs, *shared))
        process.start()
        running.callback(process.join)
        running.callback(process.terminate)
        theirs.close()
        cases.append(_Case(name, batch, own, ours))
    for case in cases:
        case.peer.recv()
    return cases


def _load(client: Client, case: _Case) -> Program:
    """Warmed at exactly its batch, which would otherwise be split to the size of another case of the same network."""
    shape = (case.batch, *compiled_peer.NETWORKS[case.name].sample)
    path, name = case.folder / "net.onnx", f"net{case.folder.name}"
    return client.load_onnx(
        path, name=name, dtype="float16", precision="fast", tuning="wait", max_batch=1, warm=[shape]
    )


def _tune(case: _Case, state: Path) -> float:
    with servers.convserve(engine="cudnn", state_dir=state) as server, connect(server.address) as client:
        started, program = time.perf_counter(), _load(client, case)
        server.wait_until_tuned()
        client.remove_program(program.name)
        print(f"{case.name} at batch {case.batch} is tuned", flush=True)
        return time.perf_counter() - started


def _measure(client: Client, case: _Case) -> list[Any]:
    """In turns. Ours starts from channels-first, and the peer from channels-last."""
    program, arrays = _load(client, case), np.load(case.folder / "arrays.npz")
    x, expected, reports, theirs = arrays["x"], arrays["y"], list[Stats](), []
    program(x)
    for _ in range(_TURNS):
        case.peer.send(_REPLAYS)
        seconds, their_y = case.peer.recv()
        theirs += seconds
        for _ in range(_REPLAYS):
            y = program(x, on_stats=reports.append)
        errors = [float(np.linalg.norm(each - expected) / np.linalg.norm(expected)) for each in (y, their_y)]
        timing.check(f"the peer's {case.name}", their_y, expected, _PEER_TOLERANCE)
        timing.check(case.name, y, expected, max(_TOLERANCE, 2 * errors[1]))
    client.remove_program(program.name)
    mine, peer = (1e6 * statistics.median(each) for each in ([each.compute_seconds for each in reports], theirs))
    return [case.name, case.batch, mine, peer, peer / mine, *(f"{each:.0e}" for each in errors)]
