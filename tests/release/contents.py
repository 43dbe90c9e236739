"""What a release's state folder holds, and the right results. Stored folders depend on every value here."""

import math
import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from convserve.client import Graph
from tests.support.oracle import Case, assert_close
from tests.support.servers import Server, run_command

HERE = Path(__file__).parent
RELEASES = sorted(path.name for path in HERE.glob("[0-9]*"))

OWNER, TOKEN = "alice", "a-token-for-tests-only"
KERNEL_KEY, KERNEL = "a kernel's key", bytes(range(256))

_UNTUNED = {"tuning": "off"}
CACHED = [
    ("forward", Case((2, 3, 9, 9), (4, 3, 3, 3), padding=1, bias=True, relu=True)),
    ("forward", Case((1, 2, 12), (2, 2, 3), "int8", policy={"deterministic": True})),
    ("forward", Case((1, 2, 12), (2, 2, 3), "complex64", flip=True, policy=_UNTUNED)),
    ("dgrad", Case((1, 4, 8, 8), (4, 2, 3, 3), "float16", 2, ((0, 1), (2, 1)), groups=2, policy=_UNTUNED)),
    ("wgrad", Case((1, 2, 6, 6, 6), (2, 2, 2, 2, 2), "float64", dilation=2, layout="channels_last", policy=_UNTUNED)),
]
# The test saboteur picks its victims by batch size.
BARRED = Case((7, 2, 9), (2, 2, 3), policy={"deterministic": True})
JOB_CASE = Case((1, 2, 8), (3, 2, 3), padding=1)
HANGING_BATCH = 5


def start_server(state_dir, environment=None):
    tokens = state_dir.parent / "tokens"
    tokens.write_text(f"{OWNER} {TOKEN}\n")
    tokens.chmod(0o600)
    path = os.pathsep.join(filter(None, [str(HERE / "fixed_cpu"), os.environ.get("PYTHONPATH")]))
    return Server(
        state_dir,
        environment={**(environment or {}), "PYTHONPATH": path},
        credentials={"token": TOKEN},
        token_file=tokens,
        engine="cpu",
        tuning_seconds=0.1,
        # The default follows the machine's memory, and is part of the cache key.
        workspace_limit="64MiB",
        job_days=1e6,
    )


def job_command(server, *arguments):
    environment = os.environ | {"CONVSERVE_ADDRESS": server.address, "CONVSERVE_TOKEN": TOKEN}
    return run_command("job", *arguments, env=environment, check=True).stdout.strip()


def values(seed, *shape):
    """Exact in float16. NumPy does not promise that its generators keep their streams."""
    return ((np.arange(math.prod(shape)) + seed) ** 2 % 61 / 16 - 2).reshape(shape).astype("f4")


def check_cached_problems(client, on_stats=None):
    for op, case in CACHED:
        case.check(client, op, on_stats=on_stats)
    x = values(0, 3, 5)
    actual = client.log_softmax(x, tuning="off", on_stats=on_stats)
    assert_close(actual, torch.from_numpy(x).double().log_softmax(-1).numpy(), "float32")


def _weights(seed):
    shapes = [(4, 2, 3, 3), (4,), (4, 2, 2, 2), (3, 4), (3,)]
    return [values(seed + number, *shape) / 4 for number, shape in enumerate(shapes)]


def network(seed, dtype="float32"):
    """It has every operator of the first release."""
    w, bias, up, dense, dense_bias = _weights(seed)
    g = Graph(dtype)
    x = g.input("x", 2)
    pooled = g.max_pool(g.leaky_relu(g.conv(x, w, bias, padding=1), 0.125), 2)
    summed = g.add(g.clip(g.conv_transpose(pooled, up, stride=2), -1, 2), g.relu(x))
    smooth = g.average_pool(summed, 3, stride=1, padding=1, count_padding=False)
    features = g.flatten(g.concat([g.global_average_pool(smooth), g.global_max_pool(smooth)]))
    g.output("classes", g.softmax(g.dense(features, dense, dense_bias)))
    g.output("mask", g.sigmoid(smooth))
    return g


def network_outputs(seed, x):
    x, w, bias, up, dense, dense_bias = (torch.from_numpy(each).double() for each in (x, *_weights(seed)))
    pooled = F.max_pool2d(F.leaky_relu(F.conv2d(x, w, bias, padding=1), 0.125), 2)
    summed = F.conv_transpose2d(pooled, up, stride=2).clamp(-1, 2) + x.relu()
    smooth = F.avg_pool2d(summed, 3, 1, 1, count_include_pad=False)
    features = torch.cat([smooth.mean((2, 3)), smooth.amax((2, 3))], 1)
    return F.linear(features, dense, dense_bias).softmax(1).numpy(), smooth.sigmoid().numpy()


def network_input(seed):
    return values(seed, 1, 2, 6, 6)


def camera_network():
    """Its nodes have fields that release 0.1.0 lacks: dtypes, axes, constants and modes."""
    w, bias, *_ = _weights(4)
    g = Graph()
    pixels = g.input("pixels", shape=(-1, 6, 6, 2), dtype="uint8")
    x = g.divide(g.transpose(g.cast(pixels, "float32"), (0, 3, 1, 2)), 64)
    features = g.gelu(g.group_norm(g.conv(x, w, bias, padding=1, padding_mode="reflect"), 2))
    g.output("y", g.mean(g.resize(features, size=(4, 5), mode="linear", antialias=True), 1))
    return g


def camera_network_output(pixels):
    x, w, bias = (torch.from_numpy(each).double() for each in (pixels, *_weights(4)[:2]))
    padded = F.pad(x.permute(0, 3, 1, 2) / 64, (1, 1, 1, 1), "reflect")
    features = F.gelu(F.group_norm(F.conv2d(padded, w, bias), 2))
    return F.interpolate(features, (4, 5), mode="bilinear", antialias=True).mean(1).numpy()


def pixels(seed, shape, dtype):
    return (64 * values(seed, *shape) + 128).astype(dtype)


def one_output_network():
    """A job's program can have only one."""
    g = Graph()
    g.output("y", g.relu(g.conv(g.input("x", 2, 1), job_filter(), padding=1)))
    return g


def job_filter():
    return values(1, *JOB_CASE.w)


def job_items(batches=(1, 1, 2)):
    """Pairs of dy and x."""
    return [(values(10 + n, batch, 3, 8), values(20 + n, batch, 2, 8)) for n, batch in enumerate(batches)]


def job_results(op, items):
    return [JOB_CASE.expected(op, x, job_filter(), dy) for dy, x in items]


INTERRUPTED_ITEMS = job_items((1, 2, HANGING_BATCH, 1))
CAMERA_INPUT, CAMERA_MAX_BATCH = pixels(5, (2, 6, 6, 2), "u1"), 4
IMAGE, PSF, RESOLUTION = pixels(6, (7, 9), "u2"), values(7, 3, 3), (8, 4)
