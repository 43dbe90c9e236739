"""Models after `convert`. On cuDNN, the tensors are on the GPU."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from convserve.client import InvalidArgumentError
from convserve.client import torch as remote
from tests.support.torch_tensors import channels_last, with_gradients

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using padding='same'", "ignore:.*torch.jit.", "ignore::torch.jit.TracerWarning"
)
slow = pytest.mark.slow


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class OwnConvolution(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return F.conv2d(x, -weight, bias)


MODULES = {
    "circular": (lambda: nn.Conv1d(2, 4, 2, padding="same", padding_mode="circular"), (2, 5), {}),
    "reflect": (lambda: nn.Conv3d(2, 2, 2, 2, 1, padding_mode="reflect", bias=False), (1, 2, 3, 3, 3), {}),
    "output_size": (lambda: nn.ConvTranspose2d(2, 3, 3, 2, 1), (1, 2, 3, 3), {"output_size": (6, 5)}),
    "subclass": (lambda: Doubled(2, 3, 2, padding="valid"), (1, 2, 3, 3), {}),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(2, 3, 2)), (1, 2, 3), {}),
    "lazy": (lambda: nn.LazyConv2d(3, 2), (1, 2, 3, 3), {}),
    "lazy transposed": (lambda: nn.LazyConvTranspose3d(1, 2), (1, 2, 2, 2, 2), {}),
}


@pytest.mark.parametrize("kind", MODULES)
def test_converted_module_matches_the_original(client, calls, randn, kind):
    make, shape, keywords = MODULES[kind]
    x, outcomes = randn(shape), []
    for change in (partial(remote.convert, client=client), lambda module: module):
        torch.manual_seed(0)
        module = change(change(make().to(x)))
        outcomes.append((module(x, **keywords), module.state_dict()))
    assert_close(*outcomes)
    assert len(calls) == 1


def test_convert_keeps_the_model_and_takes_new_keywords(client, calls, randn):
    x, hooked = randn(1, 2, 4, 4), []
    model = nn.Sequential(nn.Conv2d(2, 3, 2), OwnConvolution(3, 2, 1)).to(x)
    model[0].register_forward_hook(lambda *unused: hooked.append(True))
    expected, parameters = model(x), list(map(id, model.parameters()))
    assert remote.convert(remote.convert(model), client=client, precision="direct") is model
    assert_close(model(x), expected)
    assert (type(model[0]), list(map(id, model.parameters())), len(hooked)) == (nn.Conv2d, parameters, 2)
    assert [keywords["precision"] for _, keywords in calls] == ["direct"]
    for keywords in ({"model": x}, {"model": model, "precision": "best"}, {"model": model, "client": "here"}):
        with pytest.raises(InvalidArgumentError, match=f"{list(keywords)[-1]} is"):
            remote.convert(**keywords)


def test_copies_of_a_converted_model_use_their_own_weights(client, calls, randn):
    x, file = randn(1, 2, 4, 4), io.BytesIO()
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.ConvTranspose2d(3, 2, 2)).to(x)
    expected = model(x)
    torch.save(remote.convert(model, client=client), file)
    copied, loaded = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(model[1].weight)
    assert_close(copied(x), expected)
    assert len(calls) == 2
    assert_close(loaded(x), expected)


def test_replica_for_data_parallel_uses_its_own_weight(client, randn, device):
    module = remote.convert(nn.ConvTranspose1d(2, 2, 3, bias=False).to(device, torch.float64), client=client)
    replica, x = module._replicate_for_data_parallel(), randn(1, 2, 4)
    replica.weight, replica.bias = randn(2, 2, 3), None
    assert_close(replica(x), F.conv_transpose1d(x, replica.weight))


@pytest.mark.gpu
@pytest.mark.parametrize("taps", [3, 9])
def test_converted_model_trains_as_a_cuda_graph(default_clients, taps):
    original, x = nn.Conv2d(2, 3, taps).cuda().double(), torch.randn(2, 2, 12, 12, device="cuda").double()
    model = remote.convert(copy.deepcopy(original))
    graphed = torch.cuda.make_graphed_callables(model, (torch.zeros_like(x),))
    for each in (original, graphed):
        each(x).square().sum().backward()
    assert_close(model.weight.grad, original.weight.grad)
    assert [each.address for each in default_clients.values()] == ["embedded"]


def small_cnn(device):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding="same", bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU(inplace=True)),
        *(nn.Conv2d(8, 16, 3, 2, 1), nn.Tanh(), nn.ConvTranspose2d(16, 3, 4, 2, 1)),
    ).to(device)


def train(model, images, autocast=False):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(20):
        with torch.autocast(images.device.type, torch.bfloat16, enabled=autocast):
            output = model(images)
            loss = F.mse_loss(output, F.avg_pool2d(images, 3, 1, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, output


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=slow)], ids=["eager", "compiled"])
@pytest.mark.parametrize("mixed", [pytest.param(False, marks=slow), True], ids=["plain", "channels_last_autocast"])
def test_converted_cnn_follows_pytorchs_loss_curve(request, client, calls, device, mixed, compiles):
    images = torch.randn(4, 3, 8, 8, dtype=torch.float64).to(device)
    memory_format = torch.channels_last if mixed else torch.contiguous_format
    expected, _ = train(small_cnn(device).double(), images)
    model = remote.convert(small_cnn(device).to(memory_format=memory_format), client=client)
    model = request.getfixturevalue("compiled")(model) if compiles else model
    losses, output = train(model, images.to(torch.float32, memory_format=memory_format), autocast=mixed)
    assert losses == pytest.approx(expected, rel=3e-2 if mixed else 1e-3)
    assert losses[-1] < 0.8 * losses[0]
    assert output.dtype == (torch.bfloat16 if mixed else torch.float32)
    assert output.is_contiguous(memory_format=memory_format)
    assert len(calls) == 20 * 11


@slow
def test_one_compiled_graph_serves_every_size(client, compiled, randn, device):
    original = small_cnn(device).double().to(memory_format=torch.channels_last)
    model = compiled(remote.convert(copy.deepcopy(original), client=client), dynamic=True, backend="aot_eager")
    for shape, stance in (((2, 3, 10, 6), "default"), ((5, 3, 12, 14), "fail_on_recompile")):
        x = channels_last(randn(shape))
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(model, x), with_gradients(original, x))


@slow
@pytest.mark.parametrize("kind", ["circular", "output_size", "subclass", "weight_norm"])
def test_converted_module_compiles(client, calls, compiled, randn, kind):
    make, shape, keywords = MODULES[kind]
    x = randn(shape)
    module = make().to(x)
    served = compiled(remote.convert(copy.deepcopy(module), client=client), backend="aot_eager")(x, **keywords)
    assert_close(served, module(x, **keywords))
    assert len(calls) == 1


@slow
def test_converted_model_exports_and_loads(client, calls, randn, device):
    model, x = small_cnn(device).eval(), randn(2, 3, 8, 8)
    expected, x = copy.deepcopy(model).double()(x).float(), x.float()
    remote.convert(model, client=client)
    assert_close(torch.export.export(model, (x,)).module()(x), expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == 4
    loaded = remote.load(model, x, client=client)
    assert_close(loaded(x), expected, rtol=1e-4, atol=1e-4)
    client.remove_program(loaded.program.name)


@pytest.mark.gpu
def test_cnn_converted_with_no_client_follows_pytorchs_loss_curve(default_clients, device):
    images = torch.randn(4, 3, 8, 8, dtype=torch.float64).to(device)
    expected, _ = train(small_cnn(device).double(), images)
    losses, _ = train(remote.convert(small_cnn(device)), images.float())
    assert losses == pytest.approx(expected, rel=1e-3)
    assert [each.address for each in default_clients.values()] == ["embedded"]
