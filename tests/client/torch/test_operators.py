"""The adapter's operators with the rest of PyTorch. On cuDNN, the tensors are on the GPU."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from convserve.client import InvalidArgumentError, connect
from convserve.client import torch as remote
from tests.support.torch_tensors import channels_last, with_gradients

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using padding='same'", "ignore:.*torch.jit.", "ignore::torch.jit.TracerWarning"
)
slow = pytest.mark.slow

# The shapes of input, weight and bias, and the keywords.
LAYERS = {
    "conv2d": ((2, 4, 5, 4), (6, 2, 3, 2), (6,), {"stride": (2, 1), "padding": (1, 0), "groups": 2}),
    "conv_transpose2d": ((2, 4, 3, 2), (4, 3, 2, 3), (6,), {"stride": 2, "output_padding": (1, 0), "groups": 2}),
    "conv3d": ((1, 2, 3, 4, 3), (3, 2, 2, 2, 1), (3,), {"padding": "same"}),
}
BOTH_KINDS = ["conv2d", "conv_transpose2d"]
ALL = (0, 1, 2)


@pytest.fixture
def layer(client, randn):
    """Our function, PyTorch's, and operands for them."""

    def make(name, **options):
        *shapes, keywords = LAYERS[name]
        ours = partial(getattr(remote, name), client=client, **keywords)
        return ours, partial(getattr(F, name), **keywords), tuple(randn(shape, **options) for shape in shapes)

    return make


def loss_of(convolve):
    return lambda *operands: convolve(*operands).sin().sum()


def dual(convolve, *operands):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(convolve(*(forward_ad.make_dual(each, each.cos()) for each in operands))).tangent


def penalty_gradient(convolve, *operands):
    operands = [each.detach().requires_grad_() for each in operands]
    slopes = torch.autograd.grad(loss_of(convolve)(*operands), operands, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in slopes), operands)


def along_itself(function):
    return lambda *operands: func.jvp(function, operands, tuple(each.cos() for each in operands))[1]


TRANSFORMS = {
    "grad": lambda f, *t: func.grad(loss_of(f), ALL)(*t),
    "vjp": lambda f, *t: func.vjp(f, *t)[1](f(*t)),
    "jvp": lambda f, *t: along_itself(f)(*t),
    "jvp of bias": lambda f, x, w, b: func.jvp(partial(f, x, w), (b,), (b,)),
    "jvp of jvp": lambda f, *t: along_itself(along_itself(f))(*t),
    "grad of jvp": lambda f, *t: func.grad(along_itself(loss_of(f)), ALL)(*t),
    "grad of grad": lambda f, *t: func.grad(loss_of(func.grad(loss_of(f), 1)), ALL)(*t),
    "no_grad inside grad": lambda f, *t: func.grad(lambda *t: (torch.no_grad()(f)(*t) * f(*t)).sum())(*t),
    "per-sample grad": lambda f, *t: func.vmap(func.grad(loss_of(f), ALL), (0, None, None))(*t),
    "dual": dual,
    "penalty": penalty_gradient,
    "jacrev": lambda f, *t: func.jacrev(f, ALL)(*t),
    "jacfwd": lambda f, *t: func.jacfwd(f, ALL)(*t),
    "hessian": lambda f, *t: func.hessian(loss_of(f), ALL)(*t),
    "jacfwd of jacfwd": lambda f, *t: func.jacfwd(func.jacfwd(loss_of(f), 1), 2)(*t),
    "functionalize": lambda f, *t: func.functionalize(f)(*t),
    "jit.trace": lambda f, *t: torch.jit.trace(lambda *t: f(*t), t)(*(each.cos() for each in t)),
    "make_fx": lambda f, *t: make_fx(lambda *t: f(*t), tracing_mode="symbolic")(*t)(*(each.cos() for each in t)),
}


@pytest.mark.parametrize("name", ["conv2d", pytest.param("conv_transpose2d", marks=slow)])
@pytest.mark.parametrize(
    "transform",
    [pytest.param(each, marks=[slow] * (each not in ("vjp", "penalty"))) for each in TRANSFORMS],
)
def test_transforms_match_pytorch(layer, name, transform):
    ours, theirs, operands = layer(name)
    run = TRANSFORMS[transform]
    assert_close(run(ours, *operands), run(theirs, *operands))


@pytest.mark.parametrize("name", ["conv2d", pytest.param("conv_transpose2d", marks=slow)])
@pytest.mark.parametrize(
    "axes",
    [(2, 0, 1), *(pytest.param(each, marks=slow) for each in [(0, None, None), (None, 4, None), (None, None, 0)])],
    ids=str,
)
def test_vmap_makes_one_convolution_of_each_kind(layer, calls, randn, name, axes):
    ours, theirs, operands = layer(name)
    operands = [
        each if axis is None else randn(3, *each.shape).movedim(0, axis)
        for each, axis in zip(operands, axes, strict=True)
    ]
    served = func.vmap(func.grad_and_value(loss_of(ours), ALL), axes)(*operands)
    assert_close(served, func.vmap(func.grad_and_value(loss_of(theirs), ALL), axes)(*operands))
    assert sorted(name for name, _ in calls) == ["dgrad", "forward", "wgrad"]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("which", [0, 1])
def test_results_and_gradients_are_channels_last_if_an_operand_is(layer, name, which):
    ours, theirs, operands = layer(name)
    operands = [channels_last(each) if index == which else each for index, each in enumerate(operands)]
    served = with_gradients(lambda *each: ours(*each).relu_(), *operands)
    assert_close(served, with_gradients(lambda *each: theirs(*each).relu_(), *operands))
    assert [each.stride() for each in served[:3]] == [channels_last(each).stride() for each in served[:3]]


def test_tensors_without_data_of_their_own(layer):
    ours, theirs, (x, w, b) = layer("conv2d", requires_grad=True)
    assert ours(x.to("meta"), w, b).shape == theirs(x, w, b).shape
    assert_close(with_gradients(ours, x[:0], w, b), with_gradients(theirs, x[:0], w, b))
    # The gradient of sgn is a tensor of zeros that has no memory.
    assert_close(torch.autograd.grad(ours(x, w, b).sgn().sum(), w)[0], torch.zeros_like(w))
    negated = torch.complex(x, x).conj().imag
    assert_close(ours(negated, w, b), theirs(-x, w, b))


@pytest.mark.parametrize("name", BOTH_KINDS)
def test_autocast_casts_all_but_float64(layer, device, name):
    ours, theirs, exact = layer(name)
    with torch.autocast(device, torch.bfloat16):
        assert ours(*exact).dtype == torch.float64
        served = with_gradients(ours, *(each.float() for each in exact))
    assert [each.dtype for each in served] == [torch.bfloat16, torch.float32, torch.float32, torch.float32]
    for got, expected in zip(served, with_gradients(theirs, *exact), strict=True):
        assert (got - expected).norm() < 0.05 * expected.norm()


def test_precision_and_determinism_are_chosen_for_each_call(client, calls, randn, device, monkeypatch):
    x, small, large = randn(1, 1, 80), randn(1, 1, 64), randn(1, 1, 65)
    remote.conv1d(x, small, client=client)
    remote.conv1d(x, large, client=client)
    x[..., 70] = torch.nan
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert_close(remote.conv1d(x, large, client=client).cpu(), F.conv1d(x.cpu(), large.cpu()), equal_nan=True)
    chosen = [(keywords["precision"], keywords["deterministic"]) for _, keywords in calls]
    assert chosen == [("direct" if device == "cuda" else None, False), (None, False), ("direct", True)]


def test_a_client_lives_until_the_backward_pass_and_no_longer(server, randn):
    x, w, client = randn(1, 1, 4), randn(1, 1, 2, requires_grad=True), connect(server.address)
    y, key, alive = remote.conv1d(x, w, client=client), client._key, weakref.ref(client)
    del client
    assert_close(torch.autograd.grad(y.sum(), w), torch.autograd.grad(F.conv1d(x, w).sum(), w))
    alive().close()
    del y
    gc.collect()
    with pytest.raises(InvalidArgumentError, match=f"{key} no longer exists"):
        torch.ops.convserve.forward(x, w, None, [3], [1], [0, 0], [1], 1, False, None, key)


@pytest.mark.gpu
def test_operands_on_different_devices_give_a_result_on_the_inputs(layer):
    ours, theirs, (x, w, b) = layer("conv2d")
    expected = with_gradients(theirs, x, w, b)
    for operands in ((x, w.cpu(), b.cpu()), (x.cpu(), w, b)):
        served = with_gradients(ours, *operands)
        assert_close(served, expected, check_device=False)
        assert [each.device for each in served] == [each.device for each in (operands[0], *operands)]


@slow
@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("op", ["forward", "dgrad", "wgrad"])
def test_operators_pass_opcheck(client, randn, op, is_channels_last):
    x, w, y = (randn(shape, requires_grad=True) for shape in ((2, 4, 5, 1), (6, 2, 3, 1), (2, 6, 3, 1)))
    a, b, result = {"forward": (x, w, y), "dgrad": (y, w, x), "wgrad": (y, x, w)}[op]
    bias = None if op == "wgrad" else randn(result.shape[1], requires_grad=True)
    arguments = a, b, bias, result.shape[2:], (2, 1), (1, 0, 1, 0), (1, 1), 2, is_channels_last, None, client._key
    torch.library.opcheck(getattr(torch.ops.convserve, op).default, arguments)


@slow
@pytest.mark.parametrize("transform", ["grad", "jvp", "per-sample grad", "dual"])
def test_transforms_compile(layer, compiled, transform):
    ours, theirs, operands = layer("conv2d")
    run = TRANSFORMS[transform]
    assert_close(compiled(lambda *each: run(ours, *each), backend="aot_eager")(*operands), run(theirs, *operands))


@slow
@pytest.mark.parametrize("name", BOTH_KINDS)
def test_complex_functions_compile(layer, compiled, name):
    ours, theirs, operands = layer(name, dtype=torch.complex128)
    assert_close(with_gradients(compiled(ours), *operands), with_gradients(theirs, *operands))


def test_result_for_a_transposed_sequence_can_be_changed_in_place(client, randn):
    x, w = randn(2, 6, 3).transpose(1, 2), randn(1, 3, 2, requires_grad=True)
    assert_close(remote.conv1d(x, w, client=client).relu_(), F.conv1d(x, w).relu_())
