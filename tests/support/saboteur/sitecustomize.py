"""Plants faults in a worker whose PYTHONPATH has this folder. It obeys the file that SABOTAGE names; see faults.py."""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path


def orders():
    try:
        return json.loads(Path(os.environ["SABOTAGE"]).read_text())
    except FileNotFoundError:
        return {}


def fault_the_device(engine):
    from convserve.core.dtypes import DType, TensorSpec
    from convserve.server.engines.base import DeviceLostError
    from convserve.server.engines.strided_copy import Copy
    from convserve.server.engines.views import View

    if engine.device.shares_host_memory:
        raise DeviceLostError("the device reported a planted fault")
    # A kernel that reads and writes memory which is not there: a real sticky error.
    view = View.dense(TensorSpec(DType.FLOAT32, (1024,)))
    engine.device.copier(Copy(view, view))(0x1000, 0x100000, 0)


def print_as_a_library_does(engine):
    lines = (b"noise " * 20 + b"\n") * 30
    for _ in range(500):
        ctypes.CDLL(None).write(1, lines, len(lines))


FAULTS = {
    "noise": print_as_a_library_does,
    "none": lambda engine: None,
    "slow": lambda engine: time.sleep(1),
    "lag": lambda engine: time.sleep(0.05),
    "hang": lambda engine: ctypes.PyDLL(None).sleep(600),
    "segfault": lambda engine: ctypes.string_at(0),
    "device": fault_the_device,
}


def plant():
    import faulthandler

    from convserve.server.engines import registry
    from convserve.server.engines.base import OutOfMemoryError
    from convserve.server.engines.rewrites import recipes

    build, open_engine = recipes.build, registry.open_engine

    def strike(engine, problem, algorithm_id):
        now = orders()
        if "fault" in now and now["batch"] == getattr(problem, "batch", None):
            if now.get("algorithm_id", algorithm_id) != algorithm_id:
                return
            with open(os.environ["SABOTAGE"] + ".log", "a") as log:
                print(algorithm_id, file=log)
            if now.get("once"):
                os.unlink(os.environ["SABOTAGE"])
            faulthandler.disable()
            FAULTS[now["fault"]](engine)

    def build_with_fault(engine, problem, recipe):
        plan = build(engine, problem, recipe)
        method = "run_transformed" if hasattr(plan, "run_transformed") else "run"
        run = getattr(plan, method)
        setattr(plan, method, lambda *given: (strike(engine, problem, recipes.algorithm_id(recipe)), run(*given)))
        return plan

    def open_with_little_memory(*given):
        (engine, reason), held = open_engine(*given), {}
        allocate, free = engine.device.allocate, engine.device.free

        def allocate_within(nbytes):
            if sum(held.values()) + nbytes > orders().get("memory", 2**62):
                raise OutOfMemoryError("the device is out of memory")
            held[address := allocate(nbytes)] = nbytes
            return address

        engine.device.allocate, engine.device.free = allocate_within, lambda address: (held.pop(address), free(address))
        return engine, reason

    recipes.build, registry.open_engine = build_with_fault, open_with_little_memory


def withhold_sigkill():
    """To the supervisor, the `unkillable` process is then like one that is stuck in a driver."""
    kill = os.kill
    os.kill = lambda pid, number: (pid, number) == (orders().get("unkillable"), signal.SIGKILL) or kill(pid, number)


if "convserve.server.worker" in sys.orig_argv:
    plant()
elif "serve" in sys.orig_argv:
    withhold_sigkill()
