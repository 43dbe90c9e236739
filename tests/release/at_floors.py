"""test_floors.py runs these where every dependency is at its floor. They use no other package but pytest."""

import importlib
import json
import re
import uuid

import distributed
import grpc
import ml_dtypes
import nibabel
import numpy as np
import onnx
import PIL.Image
import pytest
import tifffile
from cuda import pathfinder
from dask import array as da
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper
from safetensors.numpy import save_file
from typer.testing import CliRunner

from convserve.cli import array_files
from convserve.cli.main import app
from convserve.client import dask
from convserve.core import geometry
from convserve.core.dtypes import DType
from convserve.core.options import ConvSettings
from convserve.core.problem import Direction
from convserve.server.engines.cuda import kernels, load
from convserve.server.engines.cudnn import graph, library
from convserve.server.engines.cufft import library as cufft
from tests.support.docs import ROOT
from tests.support.faults import health_of
from tests.support.servers import Server, run_command

# Small whole numbers, so that the results are exact in bfloat16.
X, W = (np.random.default_rng(0).integers(-3, 4, shape).astype("f4") for shape in ((2, 2, 8, 8), (3, 2, 3, 3)))
Y = np.einsum("nchwrs,kcrs->nkhw", sliding_window_view(X, (3, 3), (2, 3)), W, dtype="f8")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("state"), engine="cpu", tuning_seconds=0.1) as server:
        yield server


@pytest.fixture
def command(server, monkeypatch, tmp_path):
    monkeypatch.setenv("CONVSERVE_ADDRESS", server.address)
    monkeypatch.setenv("CONVSERVE_STATE_DIR", str(server.state_dir))
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return command


def test_every_dtype_and_direction():
    done = run_command("selftest", "--engine", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr


def test_health_reflection_and_metrics(server):
    np.testing.assert_allclose(server.client.forward(X, W), Y, atol=1e-3)
    assert server.metric("convserve_requests_total", op="forward", code="OK") >= 1
    assert health_of(server.address) == "SERVING"
    with grpc.insecure_channel(server.address) as channel:
        assert "convserve.v1.ConvService" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_commands(command):
    np.save("x", X)
    np.save("w", W)
    job_id = command("job submit forward x.npy --w w.npy").stdout.split()[-1]
    command(f"job fetch {job_id} -o out")
    np.testing.assert_allclose(np.load("out/x.npy"), Y, atol=1e-3)
    assert job_id in command("job list").stdout
    assert json.loads(command("info --json").stdout)["engine"] == "cpu"
    assert "--listen" in command("serve --help").stdout


def test_image_files(command):
    plane = np.arange(48, dtype="u2").reshape(6, 8) * 1000
    np.save("w", np.ones((1, 1)))
    tifffile.imwrite("a.tif", plane, imagej=True, resolution=(2, 4), compression="lzw")
    PIL.Image.fromarray(plane).save("a.png", dpi=(254, 254))
    nibabel.save(nibabel.Nifti1Image(plane, np.diag([2, 3, 4, 1])), "a.nii.gz")
    for suffix in ("tif", "png", "nii.gz"):
        command(f"run filter a.{suffix} w.npy -o b.{suffix} --out-dtype uint16")
    with tifffile.TiffFile("b.tif") as tiff, PIL.Image.open("b.png") as png:
        scan = nibabel.load("b.nii.gz")
        assert (tiff.pages[0].resolution, round(png.info["dpi"][0]), scan.header.get_zooms()) == ((2, 4), 254, (2, 3))
        for result in (tiff.asarray(), png, scan.dataobj):
            np.testing.assert_array_equal(np.asarray(result), plane, strict=True)


@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.COMPLEX64])
def test_safetensors_file(tmp_path, dtype):
    save_file({"x": X.astype(dtype.numpy)}, tmp_path / "x.safetensors")
    np.testing.assert_array_equal(array_files.load(tmp_path / "x.safetensors"), X.astype(dtype.numpy), strict=True)


@pytest.mark.parametrize("line", ["run", "job watch", "cache export"])
def test_missing_argument_is_refused(command, line):
    assert "Missing argument" in command(line, status=2).output


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("BFLOAT16", ml_dtypes.bfloat16), ("FLOAT16", np.float16), ("FLOAT", np.float32)],
)
def test_onnx_weights(server, kind, dtype, raw):
    kind, bits = getattr(onnx.TensorProto, kind), W.astype(dtype)
    # Made by hand from onnx.proto's rules, so that a fault in onnx's writer cannot hide one in its reader.
    listed = {"float_data": W.ravel()} if bits.itemsize == 4 else {"int32_data": bits.view("u2").ravel().tolist()}
    w = onnx.TensorProto(name="w", data_type=kind, dims=W.shape, **({"raw_data": bits.tobytes()} if raw else listed))
    x, y = (helper.make_tensor_value_info(name, kind, each.shape) for name, each in (("x", X), ("y", Y)))
    body = helper.make_graph([helper.make_node("Conv", ["x", "w"], ["y"])], "layer", [x], [y], [w])
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 22)])
    program = server.client.load_onnx(model, name="layer", precision="direct")
    np.testing.assert_array_equal(program(X.astype(dtype)).astype("f8"), Y)


def test_dask_cluster(server):
    x = da.from_array(X, chunks=(1, 2, 4, 8))
    with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None, worker_dashboard_address=None):
        y = dask.forward(x, W, servers=server.address, tuning="off")
        y, dw = da.compute(y, dask.wgrad(y, x, W.shape, servers=server.address, tuning="off"))
    np.testing.assert_allclose(y, Y, atol=1e-3)
    expected = np.einsum("nchwrs,nkhw->kcrs", sliding_window_view(X, (3, 3), (2, 3)), Y)
    np.testing.assert_allclose(dw, expected, atol=0.1)


def test_nvidias_libraries_load_and_work_as_far_as_they_do_with_no_gpu():
    problem = geometry.describe(Direction.FORWARD, DType.FLOAT16, X.shape, W.shape, ConvSettings(), bias=False)
    with library.Descriptors(library.Library()) as descriptors:
        assert len(graph.operations(descriptors, problem)) == 1
    assert cufft.version(cufft.load()).startswith("12.")
    for name in ("cudnn", "cublasLt", "cufft"):
        assert "site-packages" in pathfinder.load_nvidia_dynamic_lib(name).abs_path
    for source in (
        "cuda/copy.cu",
        "cuda/pooling.cu",
        "cufft/spectra.cu",
        "cudnn/log_softmax.cu",
        "cuda/stream_pause.cu",
    ):
        variant = kernels.Variant(source, DType.FLOAT32, DType.FLOAT32)
        assert kernels.compile_source(kernels.source_of(variant), 90).startswith(b"\x7fELF")
    assert load.LoadReader(uuid.UUID(int=0)).read() == (None, None)


@pytest.mark.parametrize(
    ("device", "provider", "bindings"),
    [("cuda", "cudnn", "cuda.bindings.driver"), ("cuda", "cufft", "pynvml"), ("hip", "miopen", "rocm.bindings.hip")],
)
def test_bindings_that_need_a_gpu_have_every_name_that_is_used(device, provider, bindings):
    importlib.import_module(f"convserve.server.engines.{provider}.provider")
    source = "".join(path.read_text() for path in (ROOT / "server/engines" / device).glob("*.py"))
    names = set(re.findall(rf"(?<![\w.]){bindings.rpartition('.')[2]}\.(\w+)", source))
    module = importlib.import_module(bindings)
    assert names
    assert [name for name in names if not hasattr(module, name)] == []
