"""The cuDNN engine in this process, for what a server's checks and fallbacks would hide."""

import subprocess
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from convserve.core import geometry
from convserve.core.dtypes import DType
from convserve.core.options import ConvSettings
from convserve.core.problem import RELU, Direction
from convserve.server.engines.base import EngineError
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.registry import open_engine
from convserve.server.engines.rewrites import recipes
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.views import View
from tests.support.graphs import ACTIVATIONS, fused_case
from tests.support.inprocess import inputs_of, on_device, problem_of, run_on_device
from tests.support.nonfinite import BLOCKS, LARGE_FILTERS, assert_confined, poisoned
from tests.support.oracle import OPS, Case, assert_close, random_array, relative_error
from tests.support.servers import run_command

pytestmark = pytest.mark.gpu


def test_capture_that_fails_leaves_the_device_usable(gpu):
    with pytest.raises(EngineError, match="CAPTURE"):
        gpu.device.capture_graph(gpu.device.synchronize)
    address, copy = on_device(gpu, np.arange(4, dtype="i4")), np.zeros(4, "i4")
    gpu.device.download(copy.ctypes.data, address, copy.nbytes)
    gpu.device.synchronize()
    assert copy.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("source_dtype", "target_dtype"),
    [
        *((name, name) for name in ("float16", "bfloat16", "float32", "float64", "int8", "int32")),
        *(("float32", name) for name in ("float16", "bfloat16", "float64")),
        *(("int8", name) for name in ("float32", "float64")),
        ("bfloat16", "float32"),
        ("float64", "int32"),
    ],
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2), (2, 0, 1, 3)])
@pytest.mark.parametrize("fused", [False, True])
def test_copy_kernel_equals_numpy(gpu, source_dtype, target_dtype, order, fused):
    rng = np.random.default_rng(0)
    stored = random_array(rng, (3, 37, 5, 70), source_dtype, scale=50)
    source = stored[:, ::-1, 1:].transpose(order)
    target, addend = (
        np.zeros(source.shape, DType(target_dtype).numpy),
        random_array(rng, source.shape[-1], target_dtype),
    )
    if target_dtype == "int8":
        stored //= 4
        addend //= 4
    views = [
        View(DType(a.dtype.name), a.shape, a.strides) for a in (target, source, np.broadcast_to(addend, source.shape))
    ]
    addresses = [on_device(gpu, array) for array in (target, stored, addend)]
    copier = gpu.device.copier(Copy(views[0], views[1], views[2] if fused else None, fused, RELU if fused else None))
    copier(addresses[0], addresses[1] + source.ctypes.data - stored.ctypes.data, addresses[2])
    gpu.device.download(target.ctypes.data, addresses[0], target.nbytes)
    gpu.device.synchronize()
    for address in addresses:
        gpu.device.free(address)

    working = "f8" if {source_dtype, target_dtype} & {"float64", "int32"} else "f4"
    expected = np.maximum(addend.astype(working) - source.astype(working), 0) if fused else source.astype(working)
    expected = np.rint(expected) if target_dtype == "int32" else expected
    np.testing.assert_array_equal(target.astype(working), expected.astype(target.dtype).astype(working))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("start", [0, 2, 16])
@pytest.mark.parametrize("addend_axis", [None, 1, 2])
def test_copy_in_wide_accesses(gpu, dtype, start, addend_axis):
    rng = np.random.default_rng(0)
    stored, addend = (rng.integers(-50, 50, shape).astype(dtype) for shape in ((5, 48, 80), 48))
    target, window = np.zeros((5, 48, 48), dtype), [slice(None), slice(None), slice(start, start + 48)]
    whole, source, added = (View(DType(dtype), a.shape, a.strides) for a in (target, stored, addend))
    added = addend_axis and added.repeat(0, 5).repeat(3 - addend_axis, 48)
    addresses = [on_device(gpu, array) for array in (target, stored, addend)]
    gpu.device.copier(Copy(whole, source[window], added))(
        addresses[0], addresses[1] + source[window].offset, addresses[2]
    )
    gpu.device.download(target.ctypes.data, addresses[0], target.nbytes)
    gpu.device.synchronize()
    expected = stored[tuple(window)] + (np.expand_dims(addend, 2 - addend_axis) if addend_axis else 0)
    np.testing.assert_array_equal(target, expected)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 1, 19, 19, 19), (8, 1, 8, 8, 8)),
        Case((3, 4, 40, 37), (6, 2, 9, 8), "float16", (2, 1), ((3, 3), (1, 1)), (1, 2), 2, "channels_last"),
        Case((2, 3, 300), (2, 3, 65), "float64", 2, ((5, 40),), flip=True),
        Case((2, 4, 41, 30), (6, 2, 8, 9), "complex64", (1, 2), ((4, 3), (0, 2)), (2, 1), 2, "channels_last"),
        Case((2, 3, 301), (2, 3, 64), "complex128", padding=((31, 32),), flip=True),
        Case((1, 2, 11, 13, 17), (2, 2, 4, 4, 4), "complex64", filter_layout="channels_last"),
    ],
)
@pytest.mark.parametrize("many_results", [0, 2**60])
def test_cufft_equals_pytorch(gpu, case, op, many_results, monkeypatch):
    monkeypatch.setattr("convserve.server.engines.cufft.spectra._MANY_RESULTS", many_results)
    problem, operands = problem_of(case, op), case.operands()
    spectral = [each for each in next(recipes.candidate_tiers(gpu, problem, 2**30)) if "cuFFT" in each.name]
    assert any("complex as real" not in each.name and "padded x" not in each.name for each in spectral)
    for candidate in spectral:
        plan = recipes.build(gpu, problem, candidate.recipe)
        actual = run_on_device(gpu, plan, problem, inputs_of(case, op, *operands, None))
        assert_close(actual, case.expected(op, *operands), case.dtype)


def test_cufft_leaves_the_filter_of_a_complex_transposed_convolution_unconjugated(gpu):
    case = Case((2, 2, 30, 31), (3, 2, 7, 8), "complex64", padding=2)
    problem, (x, w, dy) = replace(problem_of(case, "dgrad"), plain_transpose=True), case.operands()
    candidate = gpu.candidates(problem, 2**30)[0]
    actual = run_on_device(gpu, gpu.build(problem, candidate.recipe), problem, [dy, w])
    assert_close(actual, case.expected("dgrad", x, w.conj(), dy), case.dtype)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("case", [*LARGE_FILTERS, Case((1, 1, 1500, 1700), (1, 1, 6, 7), padding=2)])
def test_cufft_confines_nans_and_infinities_also_when_replayed(gpu, case, op):
    problem = problem_of(case, op)
    listed = next(recipes.candidate_tiers(gpu, problem, 2**30))
    recipe = next(each for each in listed if each.name.endswith("cuFFT") and "as real" not in each.name).recipe
    plan = recipes.build(gpu, problem, recipe)
    *inputs, output = (gpu.device.allocate(spec.nbytes) for spec in (*problem.inputs, problem.output))
    workspace, actual = (
        gpu.device.allocate(plan.workspace_bytes),
        np.empty(problem.output.shape, problem.output.dtype.numpy),
    )
    gpu.device.fill(workspace, 0xFF, plan.workspace_bytes)
    run, recording = partial(plan.run, inputs, output, workspace), None
    # The last run is clean, and must keep no mark of the others.
    for which in ([0], [1], [0, 1], []):
        operands, expected = poisoned(case, op, which)
        for address, array in zip(inputs, inputs_of(case, op, *operands, None), strict=True):
            gpu.device.upload(address, array.ctypes.data, array.nbytes)
        recording.replay() if recording else run()
        gpu.device.download(actual.ctypes.data, output, actual.nbytes)
        gpu.device.synchronize()
        assert_confined(actual, expected, case.dtype)
        recording = recording or gpu.device.capture_graph(run)
    recording.close()
    plan.close()
    for address in (*inputs, output, workspace):
        gpu.device.free(address)


@pytest.mark.parametrize("op", ["forward", "dgrad"])
@pytest.mark.parametrize(("case", "size"), BLOCKS)
def test_cufft_in_blocks_equals_pytorch_and_confines_nans(gpu, case, size, op):
    problem = problem_of(case, op)
    for which in ([], [0], [1]):
        operands, expected = poisoned(case, op, which)
        plan = gpu.build(problem, {"library": "cufft", "block": size})
        actual = run_on_device(gpu, plan, problem, inputs_of(case, op, *operands, None))
        if which == [1]:
            # A NaN in the filter also meets the zeros around dy, so it fills its whole channel.
            axes = tuple(
                axis for axis in range(actual.ndim) if axis != (actual.ndim - 1 if "last" in case.layout else 1)
            )
            expected = np.where(np.isnan(expected).any(axes, keepdims=True), np.nan, expected)
        assert_confined(actual, expected, case.dtype)


@pytest.mark.parametrize("op", OPS)
def test_large_filter_gets_cufft_in_tiles_when_the_workspace_is_too_small_for_all(gpu, op):
    case, limit = Case((2, 1, 700, 300), (1, 1, 31, 31), padding=15), 4 * 2**20
    problem, operands = problem_of(case, op), case.operands()
    listed = next(recipes.candidate_tiers(gpu, problem, limit))
    candidate = next(each for each in listed if "cuFFT" in each.name)
    plan = recipes.build(gpu, problem, candidate.recipe)
    assert "tiles" in candidate.name
    assert plan.workspace_bytes <= limit
    actual = run_on_device(gpu, plan, problem, inputs_of(case, op, *operands, None))
    assert_close(actual, case.expected(op, *operands), case.dtype)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("x", "w"), [((256, 256, 256), (31, 31, 31)), ((64, 512, 512), (33, 33, 33)), ((4096, 4096), (255, 255))]
)
def test_cufft_comes_first_for_a_large_filter(gpu, x, w, op):
    problem = problem_of(Case((1, 1, *x), (1, 1, *w), padding=w[0] // 2), op)
    assert next(recipes.candidate_tiers(gpu, problem, 2**32))[0].name.startswith("cuFFT")


def test_banned_engine_is_not_offered(gpu, monkeypatch):
    problem = problem_of(Case((2, 8, 12, 12, 12), (8, 8, 3, 3, 3), "float16"), "dgrad")
    offered = {each.recipe["engine"] for each in gpu.candidates(problem, 0)}
    monkeypatch.setattr("convserve.server.engines.cudnn.provider.banned_engines", lambda *_: {min(offered)})
    assert 23 not in offered
    assert {each.recipe["engine"] for each in gpu.candidates(problem, 0)} - {23} == offered - {min(offered)}
    assert " cublas=13." in gpu.info.fingerprint


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 3, 45, 48), (16, 3, 7, 7), "float16", 2, 3, bias=True, relu=True),
        Case((2, 1, 9, 10, 37), (8, 1, 3, 3, 3), "float16", (2, 1, 2), 1),
    ],
)
def test_folds_equal_pytorch(gpu, case, op):
    problem, operands = problem_of(case, op), [*case.operands(), case.bias_for(op)]
    listed = reversed(next(recipes.candidate_tiers(gpu, problem, 2**30)))
    by_route = {str(each.recipe["rewrites"]): each for each in listed if "space-to-depth" in each.name}
    assert len(by_route) >= 3
    for candidate in by_route.values():
        plan = recipes.build(gpu, problem, candidate.recipe)
        actual = run_on_device(gpu, plan, problem, inputs_of(case, op, *operands))
        assert_close(actual, case.expected(op, *operands), case.dtype)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_separate_epilogue_equals_pytorch(gpu, activation, dtype):
    problem, inputs, expected = fused_case(activation, residual=False, last=True, dtype=dtype)
    listed = next(recipes.candidate_tiers(gpu, problem, 2**30))
    plan = recipes.build(gpu, problem, next(each for each in listed if "separate" in each.name).recipe)
    assert_close(run_on_device(gpu, plan, problem, inputs), expected, dtype)


@pytest.mark.parametrize("activation", [each for each in ACTIVATIONS if str(each) != "hard_swish"], ids=str)
def test_cudnn_has_a_right_kernel_for_each_fused_step(gpu, activation):
    problem, inputs, expected = fused_case(activation, residual=True, last=True, dtype="float16")
    errors = {}
    for candidate in gpu.providers[0].candidates(problem, 2**30):
        if candidate.recipe["engine"] not in errors:
            with suppress(EngineError):
                plan = gpu.build(problem, candidate.recipe)
                errors[candidate.recipe["engine"]] = relative_error(run_on_device(gpu, plan, problem, inputs), expected)
    print(activation, errors)
    assert min(errors.values()) < 2e-3


def test_compiled_plan_comes_back_from_the_disk(tmp_path, monkeypatch):
    case = Case((8, 32, 14, 14), (32, 1, 7, 7), "float16", padding=3, groups=32, layout="channels_last")
    problem, operands = problem_of(case, "forward"), case.operands()
    for restarted in (False, True):
        cache = KernelCache(tmp_path)
        engine, _ = open_engine("cudnn", 0, cache)
        recipe = next(each.recipe for each in engine.providers[0].candidates(problem, 2**30) if each.compiles)
        if restarted:
            monkeypatch.setattr(
                "convserve.server.engines.cudnn.compiler.configuration", lambda *_: pytest.fail("it compiled again")
            )
        else:
            engine.precompile(problem, recipe).result()
        with cache.persisting():
            plan = engine.build(problem, recipe)
        actual = run_on_device(engine, plan, problem, inputs_of(case, "forward", *operands, None))
        assert_close(actual, case.expected("forward", *operands), "float16")


def test_warm_call_builds_no_descriptor(gpu, monkeypatch):
    problem = geometry.describe(Direction.FORWARD, DType.FLOAT16, (2, 8, 9, 9), (8, 8, 3, 3), ConvSettings(), False)
    plan = gpu.build(problem, gpu.candidates(problem, 2**30)[0].recipe)
    x, w, y, workspace = (gpu.device.allocate(max(plan.workspace_bytes, 2**16)) for _ in range(4))
    plan.run((x, w), y, workspace)
    monkeypatch.setattr(
        gpu.providers[0]._library, "cudnnBackendCreateDescriptor", lambda *_: pytest.fail("built a descriptor")
    )
    plan.run((x, w), y, workspace)
    gpu.device.synchronize()
    plan.close()


def test_engine_that_stalls_the_compiler_is_not_offered_for_a_dense_layer(gpu):
    def engines(groups):
        case = Case((32, 128, 28, 28), (128, 128 // groups, 3, 3), "float16", groups=groups, layout="channels_last")
        return {candidate.recipe.get("engine") for candidate in gpu.candidates(problem_of(case, "forward"), 2**30)}

    assert 80 in engines(groups=128)
    assert 80 not in engines(groups=1)


@pytest.mark.parametrize("op", OPS)
def test_cudnn_offers_many_algorithms_and_precision_filters_them(start_server, op):
    client = start_server(tuning_seconds=10).client
    rankings = {
        precision: Case((8, 32, 28, 28), (32, 32, 3, 3), padding=1, policy={"precision": precision}).tune(client, op)
        for precision in ("fast", "full", "direct")
    }
    usable = {name: [each for each in ranking if not each.rejection] for name, ranking in rankings.items()}
    notes = {name: Counter(note for each in ranking for note in each.notes) for name, ranking in usable.items()}
    print(notes, *rankings["fast"], sep="\n")
    assert len(usable["direct"]) >= 3
    assert notes["fast"]["tf32"]
    assert not notes["full"]["tf32"]
    assert not {"tf32", "fft", "winograd"} & set(notes["direct"])
    assert max(each.error for each in usable["full"]) < 3e-5 < max(each.error for each in usable["fast"])


def test_auto_picks_the_gpu_and_the_demo_passes():
    demo = run_command("demo")
    print(demo.stdout)
    assert demo.returncode == 0, demo.stderr
    assert "Using the cudnn engine" in demo.stdout


def test_hidden_gpu_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    refused = run_command("serve", "--engine=cudnn", "--listen=0", "--metrics-listen=off", f"--state-dir={tmp_path}")
    assert refused.returncode == 1
    assert "CUDA_VISIBLE_DEVICES" in refused.stderr


def test_sticky_error_is_recognised():
    program = """
from convserve.core.dtypes import DType
from convserve.server.engines.base import DeviceLostError
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.registry import open_engine
from convserve.server.engines.views import View

engine, _ = open_engine("cudnn", 0)
view = View(DType.FLOAT32, (4,), (4,))
engine.device.copier(Copy(view, view))(256, 512, 0)
try:
    engine.device.synchronize()
except DeviceLostError as error:
    print(error)
"""
    assert "ILLEGAL_ADDRESS" in subprocess.check_output([sys.executable, "-P", "-c", program], text=True)
