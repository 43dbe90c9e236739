"""Sharpens a 3-D volume by Richardson-Lucy deconvolution: x = x A'(y / A x), where A blurs.

    python examples/deconvolve.py blurred.npy psf.npy sharp.npy

One iteration is a program, and x and y stay on the server throughout. It needs a running server.
"""

import argparse
import uuid
from pathlib import Path

import numpy as np

from convserve.client import Graph, connect


def one_iteration(psf: np.ndarray, floor: float) -> Graph:
    """`floor` is the least value to divide by."""
    # A measured PSF is in counts, whose sum would overflow their type and scale the result.
    psf = psf.astype(np.float64)
    if not psf.sum() > 0:
        raise SystemExit(f"the point spread function sums to {psf.sum()}; it must have a positive sum")
    w, graph = psf[None, None] / psf.sum(), Graph("float32")
    x, y = graph.input("x", channels=1, spatial_axes=3), graph.input("y", channels=1, spatial_axes=3)
    ratio = graph.divide(y, graph.maximum(graph.conv(x, w, padding="same", flip=True), floor))
    graph.output("next", graph.multiply(x, graph.relu(graph.conv_transpose(ratio, w, padding="same", flip=True))))
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("blurred", type=Path)
    parser.add_argument("psf", type=Path, help="the point spread function, with its centre in the middle, at any scale")
    parser.add_argument("sharp", type=Path)
    parser.add_argument("--iterations", type=int, default=50)
    given = parser.parse_args()
    blurred = np.load(given.blurred).astype(np.float32)[None, None]
    # Below this, the blur of a dark region may be nothing but an FFT's rounding.
    graph = one_iteration(np.load(given.psf), floor=1e-6 * float(blurred.max()) or 1.0)

    with connect() as c:
        # Under a fixed name, another run would replace this one's program.
        iterate = c.load_program(graph, name=f"richardson-lucy-{uuid.uuid4()}")
        try:
            x, y = c.put(np.full_like(blurred, blurred.mean())), c.put(blurred)
            for _ in range(given.iterations):
                x = iterate(x, y, keep=True)
            np.save(given.sharp, x.numpy()[0, 0])
        finally:
            c.remove_program(iterate.name)


if __name__ == "__main__":
    main()
