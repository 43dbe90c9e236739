"""Expected values, from PyTorch in float64. Nothing here uses convserve."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

OPS = ("forward", "dgrad", "wgrad")
FLOATS = ("float16", "bfloat16", "float32", "float64")
# With NumPy's name for each.
PADDING_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap", "symmetric": "symmetric"}
TOLERANCES = {
    "float16": 2e-3,
    "bfloat16": 1e-2,
    "float32": 1e-4,
    "float64": 1e-12,
    "complex64": 1e-4,
    "complex128": 1e-12,
    "int32": 0,
}


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def random_array(rng, shape, dtype, scale=1.0):
    if dtype in ("int8", "int32"):
        return rng.integers(-128, 128, shape).astype(dtype)
    values = rng.standard_normal(shape)
    if dtype.startswith("complex"):
        values = values + 1j * rng.standard_normal(shape)
    return (values * scale).astype(numpy_dtype(dtype))


def wide(array):
    return np.array(array, np.complex128 if np.iscomplexobj(array) else np.float64, order="C")


def _norm(array):
    """Not NumPy's, which calls BLAS: a fork hangs any thread that is inside a threaded OpenBLAS."""
    parts = wide(array).ravel().view(np.float64)
    return np.sqrt(np.einsum("i,i", parts, parts))


def relative_error(actual, expected):
    return _norm(wide(actual) - expected) / max(_norm(expected), 1e-300)


def assert_close(actual, expected, dtype, precision="full"):
    assert actual.dtype == numpy_dtype(dtype)
    assert actual.shape == expected.shape
    tolerance = 2e-3 if precision == "fast" and dtype in ("float32", "complex64") else TOLERANCES[dtype]
    assert relative_error(actual, expected) <= tolerance


def to_layout(array, layout):
    """From channels-first. A number is the width of NCHW_VECT_C."""
    if isinstance(layout, int):
        return np.moveaxis(array.reshape(len(array), -1, layout, *array.shape[2:]), 2, -1)
    return np.moveaxis(array, 1, -1) if layout == "channels_last" else array


@dataclass
class Case:
    """Shapes are channels-first whatever the layouts. `padding` is one (before, after) pair per axis, or a number."""

    x: tuple
    w: tuple
    dtype: str = "float32"
    stride: tuple | int = 1
    padding: tuple | int = 0
    dilation: tuple | int = 1
    groups: int = 1
    layout: str | int = "channels_first"
    filter_layout: str | int | None = None
    flip: bool = False
    bias: bool = False
    relu: bool = False
    out_dtype: str | None = None
    policy: dict = field(default_factory=dict)
    padding_mode: str | None = None

    @property
    def keywords(self):
        layouts = {"layout": self.layout, "filter_layout": self.filter_layout}
        return {
            **{name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups", "flip", "out_dtype")},
            **{name: "NCHW_VECT_C" if isinstance(layout, int) else layout for name, layout in layouts.items()},
            **self.policy,
            **({"padding_mode": self.padding_mode} if self.padding_mode else {}),
        }

    @property
    def result_dtype(self):
        return self.out_dtype or ("int32" if self.dtype == "int8" else self.dtype)

    def convolve(self, x, w):
        rank = w.ndim - 2
        pairs = [(self.padding, self.padding)] * rank if isinstance(self.padding, int) else self.padding
        if self.padding_mode:
            for axis, pair in enumerate(pairs, 2):
                positions = np.pad(np.arange(x.shape[axis]), pair, PADDING_MODES[self.padding_mode])
                x = x.index_select(axis, torch.from_numpy(positions).to(x.device))
        else:
            x = F.pad(x, [side for pair in reversed(pairs) for side in pair])
        w = w.flip(list(range(2, w.ndim))) if self.flip else w
        return getattr(F, f"conv{rank}d")(x, w, None, self.stride, 0, self.dilation, self.groups)

    def operands(self, seed=0):
        """x, w and dy, channels-first."""
        rng = np.random.default_rng(seed)
        y = self.convolve(torch.empty(self.x, device="meta"), torch.empty(self.w, device="meta")).shape
        return [random_array(rng, shape, self.dtype) for shape in (self.x, self.w, tuple(y))]

    def expected(self, op, x, w, dy, bias=None):
        """In the case's layouts."""
        x, w, dy = (torch.from_numpy(wide(array)) for array in (x, w, dy))
        if op == "forward":
            result = self.convolve(x, w)
        else:
            operand = (x if op == "dgrad" else w).requires_grad_()
            (result,) = torch.autograd.grad(self.convolve(x, w), operand, dy)
        result = result.resolve_conj().numpy()
        if bias is not None:
            result = result + wide(bias).reshape(-1, *[1] * (result.ndim - 2))
        if self.relu and op != "wgrad":
            result = np.maximum(result, 0)
        return self.w_form(result) if op == "wgrad" else to_layout(result, self.layout)

    def w_form(self, w):
        return to_layout(w, self.filter_layout or self.layout)

    def call(self, client, op, x, w, dy, bias=None, **more):
        x, w, dy = to_layout(x, self.layout), self.w_form(w), to_layout(dy, self.layout)
        keywords = {**self.keywords, **more}
        if op == "wgrad":
            return client.wgrad(dy, x, w.shape, **keywords)
        keywords.update(bias=bias, activation="relu" if self.relu else None)
        return client.forward(x, w, **keywords) if op == "forward" else client.dgrad(dy, w, x.shape, **keywords)

    def tune(self, client, op):
        x, w = to_layout(np.empty(self.x, "i1"), self.layout), self.w_form(np.empty(self.w, "i1"))
        epilogue = {} if op == "wgrad" else {"bias": self.bias, "activation": "relu" if self.relu else None}
        return client.tune(op, x.shape, w.shape, dtype=self.dtype, **self.keywords, **epilogue)

    def bias_for(self, op):
        channels = self.w[0] if op == "forward" else self.x[1]
        wanted = self.bias and op != "wgrad"
        return random_array(np.random.default_rng(1), channels, self.result_dtype) if wanted else None

    def check(self, client, op, operands=None, **more):
        """Runs one direction, compares it with PyTorch, and returns the server's result."""
        operands = [*(operands or self.operands()), self.bias_for(op)]
        actual = self.call(client, op, *operands, **more)
        assert_close(actual, self.expected(op, *operands), self.result_dtype, self.policy.get("precision"))
        return actual


def random_case(seed, dtypes=FLOATS):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    rank, groups, dtype = pick(1, 2, 2, 3), pick(1, 1, 2, 3, 8), dtypes[seed % len(dtypes)]
    kernel, stride, dilation = (
        [pick(*options) for _ in range(rank)] for options in ((1, 2, 3, 3, 5), (1, 1, 2, 3), (1, 1, 2, 3))
    )
    padding = [pick((0, 0), (1, 1), (pick(0, 1, 2, 4), pick(0, 1, 3))) for _ in range(rank)]
    size = [
        max(d * (k - 1) + 1 - sum(pair), 1) + int(rng.integers(24 // rank))
        for k, d, pair in zip(kernel, dilation, padding, strict=True)
    ]
    channels, filters = pick(1, 2, 3, 8, 16), pick(1, 2, 5, 8, 16)
    layouts = ("channels_first", "channels_last")
    return Case(
        (pick(1, 2, 3), channels * groups, *size),
        (filters * groups, channels, *kernel),
        dtype,
        tuple(stride),
        tuple(padding),
        tuple(dilation),
        groups,
        layout=pick(*layouts),
        filter_layout=pick(None, None, None, *layouts),
        flip=pick(False, False, False, True),
        bias=pick(False, True),
        relu=pick(False, False, not dtype.startswith("complex")),
        policy={"precision": pick("full", "full", "direct", "fast"), "deterministic": pick(False, False, False, True)},
    )
