"""Real servers on MIOpen: how they start, restart and recover."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from convserve.client import TooLargeError
from tests.miopen import experiments, reports
from tests.support.oracle import OPS, Case, assert_close
from tests.support.servers import run_command

LAYER = Case((2, 4, 8, 8), (6, 4, 3, 3), padding=1, bias=True, relu=True)
LOGGING = {"MIOPEN_ENABLE_LOGGING": "1"}


def every_way(client):
    """Each direction as a saved solution, deterministically, and as tuned: the results' bytes, and the stats."""
    # The limit keeps the first from using what the last has tuned.
    stats, policies = [], ({"tuning": "off", "workspace_limit": 2**20}, {"deterministic": True}, {})
    return [LAYER.check(client, op, on_stats=stats.append, **more).tobytes() for more in policies for op in OPS], stats


def test_auto_picks_it_only_when_it_works(start_with):
    info = start_with("auto").client.info()
    assert (info.engine, info.device) == ("miopen", "Simulated AMD GPU")
    assert info.versions["architecture"] == "gfx90a:sramecc+:xnack-" and info.versions["miopen"].startswith("3.")
    info = start_with("auto", HIP_DOUBLE_DEVICES="0").client.info()
    assert info.engine == "cpu" and "miopen is unusable: the HIP runtime finds no AMD GPU" in info.engine_reason


def test_auto_passes_over_a_gpu_that_miopen_cannot_compile_for(start_with):
    info = start_with("auto", HIP_DOUBLE_COMPILER="false").client.info()
    assert info.engine == "cpu" and "cannot start on Simulated AMD GPU, a gfx90a" in info.engine_reason


def test_device_that_does_not_exist(start_server):
    with pytest.raises(RuntimeError, match="--device is 1, but the GPUs are numbered 0 to 0"):
        start_server(device=1)


def test_miopen_on_another_runtime_than_ours_is_refused(start_with, tmp_path):
    runtime = Path(os.environ["ROCM_PATH"], "lib/libamdhip64.so").resolve()
    (tmp_path / "lib").mkdir()
    renamed = runtime.read_bytes().replace(runtime.name.encode(), runtime.name.encode()[:-1] + b"0")
    (tmp_path / "lib/libamdhip64.so").write_bytes(renamed)
    with pytest.raises(RuntimeError, match=r"does not use the HIP runtime .* Set ROCM_PATH"):
        start_with(ROCM_PATH=str(tmp_path))


ROCM_SDK = """
def find_libraries(name):
    if name not in {libraries!r}:
        raise ModuleNotFoundError(f"Unknown rocm library {{name}}")
    if {libraries!r}[name] is None:
        raise FileNotFoundError(name)
    return [{libraries!r}[name]]
"""


@pytest.mark.parametrize("has_miopen", [True, False])
def test_rocm_from_pip(start_with, tmp_path, has_miopen):
    """Its package rocm_sdk finds libraries by lower-case names. Without MIOpen there, the system's is used."""
    system, copy = Path(os.environ["ROCM_PATH"], "lib"), tmp_path / "libMIOpen.so.1"
    expected = shutil.copy(system / "libMIOpen.so", copy) if has_miopen else (system / "libMIOpen.so").resolve()
    libraries = {"amdhip64": str(system / "libamdhip64.so"), "miopen": str(copy) if has_miopen else None}
    (tmp_path / "rocm_sdk.py").write_text(ROCM_SDK.format(libraries=libraries))
    maps = Path(f"/proc/{start_with(PYTHONPATH=str(tmp_path)).worker_pid}/maps").read_text()
    assert {word for word in maps.split() if "libMIOpen" in word} == {str(expected)}


def test_restart_loads_saved_solutions_and_neither_searches_nor_compiles(start_with, capfd):
    with start_with(**LOGGING) as first:
        before, stats = every_way(first.client)
    assert not any(each.cache_hit for each in stats) and "miopenFindSolutions" in capfd.readouterr().err
    with start_with(**LOGGING, HIP_DOUBLE_COMPILER="false") as second:
        after, again = every_way(second.client)
        assert second.metric("convserve_algo_cache_misses_total") == 0
    log = capfd.readouterr().err
    assert after == before and [each.algorithm_id for each in again] == [each.algorithm_id for each in stats]
    assert "miopenLoadSolution" in log and "miopenRunSolution" in log and "miopenFindSolutions" not in log


def test_recipes_outlive_their_saved_solutions(start_with):
    with start_with() as first:
        before, _ = every_way(first.client)
    solutions = [file for file in (first.state_dir / "kernels").iterdir() if file.is_file()]
    assert len(solutions) == len(OPS)
    solutions[0].unlink()
    solutions[1].write_bytes(solutions[1].read_bytes()[:-9])
    after, stats = every_way(start_with().client)
    assert after == before and all(each.cache_hit for each in stats)


def test_its_files_are_private_and_in_the_state_folder(start_with, tmp_path):
    server = start_with(HOME=str(tmp_path / "home"))
    LAYER.check(server.client, "forward", tuning="off")
    kernels = server.state_dir / "kernels"
    assert list((kernels / "miopen").glob("gfx90a*")) and not (tmp_path / "home").exists()
    assert {each.stat().st_mode & 0o777 for each in (kernels, *kernels.iterdir())} == {0o600, 0o700}


def test_serves_with_a_state_folder_that_cannot_be_written(start_with, tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/kernels").touch()
    (tmp_path / "tmp").mkdir()
    with start_with(TMPDIR=str(tmp_path / "tmp")) as server:
        LAYER.check(server.client, "forward")
        assert list((tmp_path / "tmp").glob("convserve-miopen-*/gfx90a*"))
    assert not list((tmp_path / "tmp").glob("convserve-miopen-*"))


def test_state_folder_that_fails_later_costs_one_worker(own_reports, start_with):
    server = start_with()
    shutil.rmtree(server.state_dir / "kernels")
    (server.state_dir / "kernels").touch()
    Case(LAYER.x, LAYER.w, "float16").check(server.client, "forward")
    assert server.client.info().restarts == 1


def test_kernel_that_crashes_costs_one_worker(own_reports, start_with, tmp_path, capfd):
    client = start_with(HIP_DOUBLE_CRASH=str(tmp_path / "crash")).client
    LAYER.check(client, "wgrad")
    (tmp_path / "crash").touch()
    LAYER.check(client, "wgrad")
    assert client.info().restarts == 1 and "the GPU reported hipErrorLaunchFailure" in capfd.readouterr().err


def test_too_little_memory_to_search_is_an_error_that_passes(start_with):
    client = start_with(HIP_DOUBLE_BYTES=str(2**24)).client
    with pytest.raises(TooLargeError, match="too little free memory for MIOpen to search"):
        client.forward(np.ones((1, 1, 1100, 1100), "f4"), np.ones((1, 1, 1, 1), "f4"))
    LAYER.check(client, "forward")


def test_warm_request_allocates_nothing(own_reports, start_with):
    with start_with() as server:
        every_way(server.client)
        (pid,) = (file.stem for file in own_reports.glob("*.tally"))
        before = reports.tally(own_reports, pid)
        every_way(server.client)
        after = reports.tally(own_reports, pid)
        resident = server.client.put(np.ones(9, "f4"))
    assert after["launches_ever"] >= before["launches_ever"] + 9
    assert after["allocations_ever"] == before["allocations_ever"]
    assert resident.shape == (9,) and reports.complaints(own_reports) == []


@pytest.mark.parametrize("op", OPS)
def test_solvers_that_need_a_workspace(start_with, op):
    client, case = start_with(**experiments.GEMM).client, Case((2, 4, 9, 8), (6, 4, 3, 3), padding=1)
    with_workspace = [each for each in case.tune(client, op) if "GEMM" in each.algorithm]
    assert [(bool(each.workspace_bytes), each.rejection) for each in with_workspace] == [(True, None)] * 2
    for candidate in with_workspace:
        case.check(client, op, algo=candidate)


def test_serves_when_find_fails(start_with, capfd):
    # Debian leaves out the source of these kernels, so any search that includes one fails.
    client = start_with(MIOPEN_DEBUG_CONV_WINOGRAD="1", MIOPEN_DEBUG_GCN_ASM_KERNELS="1").client
    Case((2, 16, 8, 8), (16, 16, 3, 3), padding=1).check(client, "forward")
    assert "only deterministic solvers compete" in capfd.readouterr().err


def test_host_takes_a_softmax_that_miopen_cannot(start_with):
    client, stats = start_with(MIOPEN_DEBUG_OCL_SOFTMAX="0").client, []
    assert_close(client.softmax(np.zeros((2, 4), "f4"), on_stats=stats.append), np.full((2, 4), 0.25), "float32")
    assert stats[0].algorithm == "on the host"


def test_selftest():
    done = run_command("selftest")
    assert done.returncode == 0, done.stdout
    assert "Simulated AMD GPU" in done.stdout and "miopen 3." in done.stdout
    assert [line.split()[:3] for line in done.stdout.splitlines() if line.startswith("refused")] == [
        ["refused", "forward", "float64"]
    ]
    assert done.stdout.endswith("The miopen engine passed all 21 checks that it supports.\n")
