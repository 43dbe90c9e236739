"""Arrays as users hold them, and the SDK's refusals, timeouts and use from threads."""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from convserve.client import (
    CancelledError,
    ConvError,
    DeadlineExceededError,
    InvalidArgumentError,
    UnavailableError,
    connect,
)
from tests.support.oracle import Case, assert_close, wide
from tests.support.servers import eventually
from tests.support.transports import keywords_for

# Over TCP the first travels in one frame, and the second in chunks.
SMALL, LARGE = Case((2, 3, 9, 8), (4, 3, 3, 3)), Case((2, 3, 400, 300), (4, 3, 3, 3))
either_size = pytest.mark.parametrize("case", [SMALL, LARGE], ids=["small", "large"])
every_transport = pytest.mark.every_transport


def as_memmap(array, folder):
    np.save(folder / f"{array.size}.npy", array)
    return np.load(folder / f"{array.size}.npy", mmap_mode="r")


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "strided": lambda a, _: np.repeat(a, 2, -1)[..., ::2],
    "reversed": lambda a, _: a[::-1, :, ::-1],
    "broadcast": lambda a, _: np.broadcast_to(a[:1, :, :1], a.shape),
    "fortran": lambda a, _: np.asfortranarray(a),
    "read-only and unaligned": lambda a, _: unaligned(a),
    "big-endian": lambda a, _: a.astype(">f4"),
    "memmap": as_memmap,
    "tensor": lambda a, _: torch.from_numpy(a).requires_grad_(),
    "channels-last tensor": lambda a, _: torch.from_numpy(a).to(memory_format=torch.channels_last),
    "negated tensor": lambda a, _: torch.from_numpy(a * np.complex64(1j)).conj().imag,
}


@every_transport
@either_size
@pytest.mark.parametrize("form", FORMS)
def test_any_array_form(client, case, form, tmp_path):
    x, w, dy = case.operands()
    given = [FORMS[form](array, tmp_path) for array in (x, w)]
    values = [each.detach().resolve_neg().numpy() if torch.is_tensor(each) else each for each in given]
    assert_close(client.forward(*given), case.expected("forward", *values, dy), "float32")


@every_transport
@either_size
def test_bfloat16_tensor_by_dlpack(client, case):
    x, w = (torch.from_numpy(array).bfloat16() for array in case.operands()[:2])
    assert_close(client.forward(x, w), torch.conv2d(x.double(), w.double()).numpy(), "bfloat16")


@every_transport
@either_size
@pytest.mark.parametrize("form", ["dense", "fortran", "big-endian"])
def test_out_receives_the_result(client, case, form):
    x, w, dy = case.operands()
    out = np.full(dy.shape, np.nan, ">f4" if form == "big-endian" else "f4", order="F" if form == "fortran" else "C")
    assert client.forward(x, w, out=out) is out
    assert_close(out.astype("f4"), case.expected("forward", x, w, dy), "float32")


@every_transport
def test_out_may_be_an_operand(client):
    case = Case((2, 3, 400, 300), (3, 3, 3, 3), padding=1)
    x, w, dy = case.operands()
    expected = case.expected("forward", x, w, dy)
    assert_close(client.forward(x, w, padding=1, out=x), expected, "float32")


@every_transport
@either_size
def test_backward_takes_wrt_out_and_algo_per_gradient(client, case, engine):
    x, w, dy = case.operands()
    # The tests' short budget may time only one candidate. An untimed one is sure to work on the CPU engine alone.
    ranking = case.tune(client, "wgrad")
    *_, pin = (each for each in ranking if not each.rejection or (engine == "cpu" and "not tried" in each.rejection))
    assert engine == "cudnn" or not pin.chosen
    out, reports = np.empty_like(w), []
    dx, dw, db = client.backward(
        dy, x, w, wrt=("bias", "w"), out={"w": out}, algo=(None, pin, None), on_stats=reports.append
    )
    assert (dx, dw is out) == (None, True)
    assert_close(dw, case.expected("wgrad", x, w, dy), "float32")
    assert_close(db, wide(dy).sum((0, 2, 3)), "float32")
    assert [report.op for report in reports] == ["dw", "db"]
    assert reports[0].algorithm_id == pin.algorithm_id
    assert_close(client.backward(dy, x, w, wrt="x")[0], case.expected("dgrad", x, w, dy), "float32")


def test_calls_that_only_look_alike_are_told_apart(client):
    case = Case((1, 1, 6, 6), (1, 1, 2, 2), padding=((1, 1), (2, 2)))
    x, w, _ = case.operands()
    assert client.forward(x, w, stride=1, padding=np.array([1, 2])).shape == (1, 1, 7, 9)
    assert client.forward(x, w, stride=1, padding=np.array([1, 0, 2, 0], "i4")).shape == (1, 1, 8, 5)
    assert client.forward(x, w, stride=(1, 1)).shape == (1, 1, 5, 5)
    for stride in ((1.0, 1.0), (True, True)):
        with pytest.raises(InvalidArgumentError, match="use an integer"):
            client.forward(x, w, stride=stride)


def test_result_is_an_ordinary_writable_array(client):
    y = client.forward([[[1.0, 2.0, 3.0]]], [[[1.0, 1.0]]], precision="direct")
    y += 1
    assert y.tolist() == [[[4, 6]]]


X, W, DY = np.ones((2, 4, 6, 6), "f4"), np.ones((6, 4, 3, 3), "f4"), np.ones((2, 6, 4, 4), "f4")
REFUSALS = [
    (lambda c: c.forward(X, W.astype("f2")), "x is float32 but w is float16"),
    (lambda c: c.forward(X.astype(int), W), "the dtype of x is int64"),
    (lambda c: c.forward(X.astype("i4"), W.astype("i4")), "dtype is int32"),
    (lambda c: c.forward(None, W), "x is NoneType"),
    (lambda c: c.forward([[1.0], [1.0, 2.0]], W), "x is a list that cannot be read"),
    (lambda c: c.forward(np.ma.masked_equal(X, 1), W), "x has masked elements"),
    (lambda c: c.forward(X[:, :3], W), "has 3 channels, but w"),
    (lambda c: c.forward(X[0, 0], W), "x has shape (6, 6)"),
    (lambda c: c.forward(X, W[0, 0]), "w has shape (3, 3)"),
    (lambda c: c.forward(X, W[:0]), "no axis of a filter may be empty"),
    (lambda c: c.forward(X, W[:, :1], groups=4), "groups is 4; it must divide"),
    (lambda c: c.forward(X, W, groups=0), "groups is 0"),
    (lambda c: c.forward(X, W, stride=0), "stride is 0"),
    (lambda c: c.forward(X, W, stride=1.5), "stride is 1.5; use an integer"),
    (lambda c: c.forward(X, W, stride=(1, 1, 1)), "stride is (1, 1, 1)"),
    (lambda c: c.forward(X, W, stride=()), "stride is ()"),
    (lambda c: c.forward(X, W, padding=-1), "padding is -1"),
    (lambda c: c.forward(X, W, padding=(1, 1, 1)), "padding is (1, 1, 1)"),
    (lambda c: c.forward(X, W, padding=[(1, 2)]), "give 2 pairs"),
    (lambda c: c.forward(X, W, padding="reflect"), "use one of same, valid, full"),
    (lambda c: c.forward(X, W, padding=2**31 - 1), "which no memory can hold"),
    (lambda c: c.forward(X, W, layout="chwn"), "layout is 'chwn'"),
    (lambda c: c.forward(X, W, layout="NCHW_VECT_C"), "is for int8"),
    (lambda c: c.forward(X, W, precision="high"), "use one of full, direct, fast"),
    (lambda c: c.forward(X, W, deterministic="no"), "deterministic is 'no'"),
    (lambda c: c.forward(X, W, strides=2), "no keyword 'strides'"),
    (lambda c: c.forward(X, W, np.ones(4, "f4")), "bias is float32 of shape (4,)"),
    (lambda c: c.forward(X, W, np.ones(6)), "bias is float64"),
    (lambda c: c.forward(X, W, out_dtype="float16"), "out_dtype is float16"),
    (lambda c: c.forward(X, W, out=X), "out is float32 of shape (2, 4, 6, 6)"),
    (lambda c: c.forward(X, W, out=np.broadcast_to(DY, DY.shape)), "out is read-only"),
    (lambda c: c.forward(X, W, out=DY, keep=True), "out and keep"),
    (lambda c: c.forward(X, W, timeout=0), "timeout is 0"),
    (lambda c: c.forward(X, W, workspace_limit=-1), "workspace_limit is -1"),
    (lambda c: c.forward(X + 0j, W + 0j, activation="relu"), "has no meaning for complex64"),
    (lambda c: c.forward(*[np.ones((1, 2**17, 1), "i1")] * 2), "can overflow int32"),
    (lambda c: c.forward(X.astype("i1"), W.astype("i1"), np.full(6, 2**31 - 1, "i4")), "bias reaches 2147483647"),
    (lambda c: c.dgrad(DY, W, (2, 4, 7, 6)), "dy has shape (2, 6, 4, 4)"),
    (lambda c: c.dgrad(DY.astype("i1"), W.astype("i1"), X.shape), "int8 for forward"),
    (lambda c: c.wgrad(DY, X, (6, 4, -3, 3)), "no size may be negative"),
    (lambda c: c.wgrad(DY, X, W.shape, activation="relu"), "no keyword 'activation'"),
    (lambda c: c.backward(DY, X, W, wrt=("y",)), "wrt is ('y',)"),
    (lambda c: c.backward(DY, X, W, out=X), "takes out per gradient"),
    (lambda c: c.conv_transpose(DY, W, stride=2, output_padding=2), "output_padding is (2, 2)"),
    (lambda c: c.conv_transpose(X, W), "x has 4 channels"),
    (lambda c: c.conv_transpose(DY, W, padding=3), "leaves a result of size (0, 0)"),
    (lambda c: c.softmax(X, 4), "axis is 4"),
    (lambda c: c.tune("backward", X.shape, W.shape), "op is 'backward'"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_refusal_names_the_argument(client, call, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)) as refusal:
        call(client)
    assert isinstance(refusal.value, ValueError)
    assert isinstance(refusal.value, ConvError)


def test_import_is_thin():
    program = """
import sys
import google.protobuf.descriptor_pool, google.protobuf.internal.builder, grpc, numpy
before = set(sys.modules)
import convserve.client
print(*(name for name in set(sys.modules) - before if name.split(".")[0] not in sys.stdlib_module_names))
"""
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    allowed = ("convserve.client", "convserve.core", "convserve.protos", "google.protobuf", "numpy")
    assert [name for name in loaded if not name.startswith(allowed)] == ["convserve"]


@every_transport
def test_absent_server_is_named(transport):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        client = connect(address, **keywords_for(transport))
        with client, pytest.raises(UnavailableError, match=address):
            client.forward(*SMALL.operands()[:2])


@every_transport
@either_size
def test_timeout_holds_when_the_server_is_frozen(server, client, case):
    case.check(client, "forward")
    frozen = [server.worker_pid, *server.frontend_pids]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(DeadlineExceededError, match=r"0\.2 s") as late:
            case.check(client, "forward", case.operands(seed=1), timeout=0.2)
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    assert isinstance(late.value, TimeoutError)
    case.check(client, "forward")


@every_transport
def test_closed_client_refuses_calls(server, connect_to):
    with connect_to(server) as client:
        LARGE.check(client, "forward")
    for call in (client.info, lambda: SMALL.check(client, "forward")):
        with pytest.raises(CancelledError, match="closed"):
            call()


@every_transport
def test_dropped_client_leaves_no_threads(server, connect_to):
    before = set(threading.enumerate())
    LARGE.check(connect_to(server), "forward")
    eventually(lambda: set(threading.enumerate()) <= before)


@every_transport
def test_threads_share_a_client(client):
    def work(seed):
        case = (SMALL, LARGE)[seed % 2]
        case.check(client, "forward", case.operands(seed))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(48)))


def test_client_and_tensor_can_be_pickled(client):
    x, w, dy = SMALL.operands()
    resident = client.put(w)
    copy, borrowed = pickle.loads(pickle.dumps((client, resident)))
    with copy:
        assert_close(copy.forward(x, borrowed), SMALL.expected("forward", x, w, dy), "float32")
        np.testing.assert_array_equal(borrowed.numpy(), w)
    np.testing.assert_array_equal(resident.numpy(), w)


@pytest.mark.slow
def test_tensor_past_protobufs_two_gigabytes(client):
    x = np.resize(np.arange(251).astype("i1"), 2**31 + 12345)
    with client.put(x) as resident:
        assert np.array_equal(resident.numpy(), x)
