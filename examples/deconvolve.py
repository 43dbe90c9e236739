"""Sharpens a 3-D volume by projected Landweber iteration: x = max(x + A'(y - A x), 0), where A blurs.

    python examples/deconvolve.py blurred.npy psf.npy sharp.npy

One iteration is a program, and x stays on the server between them. It needs a running server.
"""

import argparse
import uuid
from pathlib import Path

import numpy as np

from convserve.client import Graph, connect


def one_iteration(psf: np.ndarray) -> Graph:
    # A measured PSF is in counts: unsigned integers would wrap when negated, and its sum would scale the result.
    psf = psf.astype(np.float64)
    if not psf.sum() > 0:
        raise SystemExit(f"the point spread function sums to {psf.sum()}; it must have a positive sum")
    psf /= psf.sum()
    # A step of this size converges for any point spread function.
    w, step = psf[None, None], 1 / np.abs(psf).sum() ** 2
    graph = Graph("float32")
    x, y = graph.input("x", channels=1, spatial_axes=3), graph.input("y", channels=1, spatial_axes=3)
    misfit = graph.add(y, graph.conv(x, -w, padding="same", flip=True))
    graph.output("next", graph.relu(graph.add(x, graph.conv_transpose(misfit, step * w, padding="same", flip=True))))
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("blurred", type=Path)
    parser.add_argument("psf", type=Path, help="the point spread function, with its centre in the middle, at any scale")
    parser.add_argument("sharp", type=Path)
    parser.add_argument("--iterations", type=int, default=50)
    given = parser.parse_args()

    with connect() as c:
        # Under a fixed name, another run would replace this one's program.
        iterate = c.load_program(one_iteration(np.load(given.psf)), name=f"landweber-{uuid.uuid4()}")
        try:
            x = y = c.put(np.load(given.blurred).astype(np.float32)[None, None])
            for _ in range(given.iterations):
                x = iterate(x, y, keep=True)
            np.save(given.sharp, x.numpy()[0, 0])
        finally:
            c.remove_program(iterate.name)


if __name__ == "__main__":
    main()
