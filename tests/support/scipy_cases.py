"""Seeded random calls of SciPy's functions, and how closely their results must be matched."""

from dataclasses import dataclass

import numpy as np
import scipy.ndimage
import scipy.signal

from convserve.client.scipy import ndimage, signal

NDIMAGE_MODES = ("reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap")
DTYPES = ("uint16", "float32", "float64", "uint8", "int16", "int32", "complex64", "int64", "complex128")


@dataclass
class Call:
    name: str
    arguments: tuple
    keywords: dict
    # By how much an integer result may differ. SciPy cuts a sum such as 6.999999999999999 to 6.
    slack: int = 0

    def run(self, client, first=None):
        module, _, name = self.name.partition(".")
        arguments = self.arguments if first is None else (first, *self.arguments[1:])
        return getattr({"ndimage": ndimage, "signal": signal}[module], name)(*arguments, **self.keywords, client=client)

    def expected(self):
        module, _, name = self.name.partition(".")
        with np.errstate(all="ignore"):
            return getattr(getattr(scipy, module), name)(*self.arguments, **self.keywords)

    def check(self, actual):
        assert_same(actual, self.expected(), self.slack, scale=self._scale())

    def _scale(self):
        magnitudes = [np.abs(each[np.isfinite(each)].astype("c16")) for each in self.arguments if hasattr(each, "ndim")]
        data, *weights = magnitudes
        scale = data.max(initial=1) * (weights[0].sum() + 1 if weights else 16)
        # SciPy transforms each operand in its own precision.
        is_mixed = self.name.startswith(("signal.fft", "signal.oa")) and self.expected().real.dtype == np.float64
        return scale * (2**29 if is_mixed and any(each.real.dtype == np.float32 for each in self.arguments) else 1)


def assert_same(actual, expected, slack=0, scale=None):
    assert type(actual) is np.ndarray
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        difference = (
            (actual - expected).view(f"i{expected.itemsize}") if expected.dtype.kind != "b" else actual ^ expected
        )
        assert np.abs(difference.astype("i8")).max(initial=0) <= slack
    else:
        scale = scale or np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=20 * np.finfo(expected.dtype).eps * scale)


class _Random:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def array(self, shape, dtype, nonfinite=False):
        if np.dtype(dtype).kind in "iu":
            limits = np.iinfo(dtype)
            return self.rng.integers(max(limits.min, -40_000), min(limits.max, 65_535), shape, dtype, endpoint=True)
        values = self.rng.standard_normal(shape) + (1j * self.rng.standard_normal(shape) if "complex" in dtype else 0)
        if nonfinite and "float" in dtype:
            values.flat[self.rng.integers(values.size, size=3)] = self.pick(np.nan, [np.nan, np.inf, -np.inf])
        return values.astype(dtype)

    def origin(self, taps):
        return int(self.rng.integers(-(taps // 2), (taps - 1) // 2 + 1))


def ndimage_call(seed, dtypes=DTYPES, outputs=(None, None, None, "float32", "float64", "int16")):
    random = _Random(seed)
    pick, name, dtype = random.pick, ndimage.__all__[seed % 8], dtypes[seed // 8 % len(dtypes)]
    ndim = pick(1, 2, 2, 3, 3, 4)
    output = None if "complex" in dtype else pick(*outputs)
    # SciPy's running sum carries a NaN to the end of its line, and no integer stands for one.
    nonfinite = name != "uniform_filter" and output != "int16" and pick(True, False)
    x = random.array([pick(1, 2, 5, 8, 13) for _ in range(ndim)], dtype, nonfinite)
    axes = tuple(int(axis) - pick(0, ndim) for axis in random.rng.permutation(ndim)[: pick(1, 2, 3, 3)])
    cval = pick(0.0, 0.0, 3.0, -2.5, np.nan if nonfinite and "float" in dtype else 1)
    keywords, arguments, slack = {"mode": pick(*NDIMAGE_MODES), "cval": cval, "output": output}, (x,), 0
    modes = pick(keywords["mode"], [pick(*NDIMAGE_MODES) for _ in axes])
    if name.startswith(("convolve", "correlate")):
        shape = (
            [pick(1, 2, 3, 4, 7, 16 if len(axes) < 3 else 6) for _ in axes]
            if name[-1] == "e"
            else [pick(1, 4, 7, 30, 140)]
        )
        w = random.array(shape, pick("float64", "float32", dtype if "complex" in dtype else "int8"))
        w[random.rng.random(shape) < pick(0, 0.3)] = 0
        arguments += (w,)
        if name.endswith("1d"):
            keywords |= {"axis": axes[0], "origin": random.origin(len(w))}
        else:
            keywords |= {"axes": tuple(sorted(axis % ndim for axis in axes)), "origin": list(map(random.origin, shape))}
    elif name == "gaussian_filter":
        arguments += (pick(1.3, [pick(0, 0.7, 2, 20) for _ in axes]),)
        order = pick(0, 0, [pick(0, 1, 2, 3) for _ in axes]) if "uint" not in (output or dtype) else 0
        keywords |= {"axes": axes, "mode": modes, "order": order, **pick({}, {"truncate": 2.5}, {"radius": 3})}
        slack = len(axes) * (1 if order == 0 else 30)
    elif name == "uniform_filter":
        sizes = [pick(1, 2, 3, 6, 20) for _ in axes]
        keywords |= {"axes": axes, "mode": modes, "size": sizes, "origin": list(map(random.origin, sizes))}
        slack = len(axes) * ("float" in dtype)
    elif name == "sobel":
        keywords |= {"axis": axes[0]}
    else:
        keywords |= {"axes": axes, "mode": modes}
    return Call(f"ndimage.{name}", arguments, keywords, slack)


def signal_call(seed, dtypes=DTYPES):
    random = _Random(seed)
    pick, name, dtype = random.pick, signal.__all__[seed % 6], dtypes[seed // 6 % len(dtypes)]
    ndim, mode = 2 if name.endswith("2d") else pick(1, 2, 3), pick("full", "same", "valid")
    shapes = np.array([[pick(1, 2, 3, 4, 7, 12, 15) for _ in range(ndim)] for _ in range(2)])
    keywords, by_fft = {"mode": mode}, name.startswith(("fft", "oa"))
    if mode == "valid":
        shapes = np.sort(shapes, axis=0)[:: pick(1, -1, -1)]
    if name.endswith("2d"):
        keywords |= {"boundary": pick("fill", "wrap", "symm"), "fillvalue": pick(0, 0, 2)}
    elif not by_fft:
        keywords |= {"method": "direct"}
    elif pick(True, False):
        keywords["axes"] = axes = [int(axis) for axis in random.rng.permutation(ndim)[: pick(1, 2)]]
        for axis in set(range(ndim)) - set(axes):
            shapes[:, axis] = pick((3, 3), (4, 1), (1, 4))
    # SciPy's FFT turns the whole result into NaNs, and it multiplies a NaN in the smaller operand by its padding.
    first = random.array(shapes[0], dtype, pick(True, False) and not by_fft and shapes[0].prod() >= shapes[1].prod())
    return Call(f"signal.{name}", (first, random.array(shapes[1], pick(dtype, dtype, "float32", dtypes[2]))), keywords)
