"""Smooths a volume that need not fit any one machine, from one Zarr store to another.

    python examples/zarr_to_zarr.py volume.zarr smooth.zarr

It needs `pip install "convserve[dask]" zarr`, and a running server. If the first store is missing, a small one is made.
"""

import argparse
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client

from convserve.client import connect
from convserve.client.scipy import ndimage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--sigma", type=float, default=1.0, help="of the Gaussian, in voxels")
    parser.add_argument("--scheduler", help="of a Dask cluster; without one, two workers start on this machine")
    parser.add_argument("--servers", help="with commas; by default CONVSERVE_ADDRESS, else each worker's own host")
    given = parser.parse_args()
    if not given.sigma > 0:
        parser.error("--sigma must be positive")
    if given.target.exists():
        parser.error(f"{given.target} exists already")
    if not given.source.exists():
        da.random.default_rng(0).random((64, 96, 96), np.float32, chunks=(32, 48, 48)).to_zarr(given.source)

    local = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with Client(given.scheduler) if given.scheduler else Client(**local):
        smooth = ndimage.gaussian_filter(
            da.from_zarr(given.source), given.sigma, output=np.float32, client=connect(given.servers)
        )
        smooth.to_zarr(given.target)
    print(f"{given.target}: {smooth.shape} in {smooth.npartitions} tiles")


if __name__ == "__main__":
    main()
