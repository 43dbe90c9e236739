from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

from convserve.client import InvalidArgumentError
from convserve.client import torch as remote

pytestmark = pytest.mark.conformance

# The name, the shapes of input, weight and bias, and the arguments after them, in PyTorch's order.
CALLS = [
    ("conv1d", (2, 2, 6), (4, 1, 3), 4, (2, 1, 1, 2)),
    ("conv2d", (1, 2, 4, 5), (2, 2, 2, 3), 2, (1, "same", (1, 2))),
    ("conv2d", (2, 4, 3), (3, 2, 2, 2), 3, ((2, 1), "valid")),
    ("conv3d", (1, 1, 3, 4, 3), (2, 1, 2, 2, 2), 2, ((1, 2, 1), (1, 0, 1))),
    ("conv_transpose1d", (2, 2, 4), (2, 2, 3), 4, (2, 1, 1, 2)),
    ("conv_transpose2d", (1, 2, 3, 2), (2, 1, 2, 2), 1, ((1, 2), 0, (2, 1), 1, (3, 1))),
    ("conv_transpose2d", (2, 3, 2), (2, 2, 2, 2), 2, (2,)),
    ("conv_transpose3d", (1, 1, 2, 2, 3), (1, 2, 2, 2, 2), 2, (2, (0, 1, 0), (1, 0, 1))),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.complex128, marks=pytest.mark.slow)])
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_matches_pytorch_and_passes_gradcheck(client, served_or_refused, call, dtype):
    name, *shapes, arguments = call
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]

    def convolve(*tensors):
        return getattr(remote, name)(*tensors, *arguments, client=client)

    with served_or_refused(dtype):
        torch.testing.assert_close(convolve(*tensors), getattr(F, name)(*tensors, *arguments), rtol=1e-11, atol=1e-11)
        assert gradcheck(convolve, tensors, nondet_tol=1e-12)


def test_cnn_follows_the_local_loss_curve(client):
    def train(conv2d, conv_transpose2d):
        torch.manual_seed(0)
        images = torch.randn(8, 1, 12, 12)
        target = F.avg_pool2d(images, 3, 1, 1)
        weights = [
            (0.2 * torch.randn(shape)).requires_grad_() for shape in ((8, 1, 3, 3), 8, (8, 8, 3, 3), (8, 1, 4, 4), 1)
        ]
        optimizer, losses = torch.optim.SGD(weights, lr=0.05, momentum=0.9), []
        for _ in range(30):
            hidden = conv2d(conv2d(images, *weights[:2], padding=1).relu(), weights[2], stride=2, padding=1).tanh()
            loss = F.mse_loss(conv_transpose2d(hidden, *weights[3:], stride=2, padding=1), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    served = train(partial(remote.conv2d, client=client), partial(remote.conv_transpose2d, client=client))
    assert served == pytest.approx(train(F.conv2d, F.conv_transpose2d), rel=1e-3)
    assert served[-1] < served[0] / 3


def test_bfloat16_channels_last_and_a_frozen_weight(client):
    torch.manual_seed(0)
    x = torch.randn(2, 4, 6, 6).bfloat16().to(memory_format=torch.channels_last).requires_grad_()
    w, exact = torch.randn(3, 4, 3, 3).bfloat16(), x.detach().double().requires_grad_()
    y, expected = remote.conv2d(x, w, client=client), F.conv2d(exact, w.double())
    y.sum().backward()
    expected.sum().backward()
    torch.testing.assert_close(y, expected.bfloat16())
    torch.testing.assert_close(x.grad, exact.grad.bfloat16())


def test_refuses_what_pytorch_refuses(client):
    x, w = torch.ones(1, 1, 4, 4), torch.ones(1, 1, 2, 2)
    with pytest.raises(InvalidArgumentError, match="1-D convolution takes 3 axes"):
        remote.conv1d(x, w, client=client)
    with pytest.raises(InvalidArgumentError, match="needs stride 1"):
        remote.conv2d(x, w, stride=2, padding="same", client=client)
    with pytest.raises(InvalidArgumentError, match=r"padding is \(1, 1, 0, 0\)"):
        remote.conv2d(x, w, padding=(1, 1, 0, 0), client=client)
    with pytest.raises(InvalidArgumentError, match="bias is list"):
        remote.conv2d(x, w, [1.0], client=client)
    with pytest.raises(InvalidArgumentError, match="the filter must fit"):
        remote.conv2d(w, x, client=client)
    with pytest.raises(InvalidArgumentError, match=r"x of shape \(2, 4, 4\) has 2 channels"):
        remote.conv2d(torch.ones(2, 4, 4), w, client=client)
    with pytest.raises(InvalidArgumentError, match="stride is"):
        remote.conv2d(x, w, stride=[0], client=client)
    with pytest.raises(InvalidArgumentError, match="must be smaller than the stride"):
        remote.conv_transpose2d(x, w, output_padding=1, client=client)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_forward_mode_and_second_derivatives_pass_gradcheck(client, served_or_refused, call, dtype):
    name, *shapes, arguments = call
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    convolve = partial(getattr(remote, name), client=client)
    options = {"fast_mode": True, "nondet_tol": 1e-12, "check_batched_grad": True}
    with served_or_refused(dtype):
        assert gradcheck(lambda *each: convolve(*each, *arguments), tensors, check_forward_ad=True, **options)
        assert gradgradcheck(lambda *each: convolve(*each, *arguments), tensors, check_fwd_over_rev=True, **options)


@pytest.mark.gpu
def test_tensors_on_a_gpu_come_back_there(client):
    x, w = (
        torch.randn(shape, dtype=torch.float64, device="cuda", requires_grad=True) for shape in ((1, 2, 5), (2, 2, 3))
    )
    for name in ("conv1d", "conv_transpose1d"):
        ours, theirs = getattr(remote, name)(x, w, client=client), getattr(F, name)(x, w)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(torch.autograd.grad(ours.sum(), (x, w)), torch.autograd.grad(theirs.sum(), (x, w)))
