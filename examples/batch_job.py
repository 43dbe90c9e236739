"""Finds the edges in a folder of 2-D .npy images, as a job that runs while this machine is off.

    python examples/batch_job.py submit images/
    python examples/batch_job.py fetch ID edges/

It needs a running server.
"""

import argparse
from pathlib import Path

import numpy as np

from convserve.client import connect

SOBEL = np.outer([-1, 0, 1], [1, 2, 1]).astype(np.float32)


def submit(folder: Path) -> None:
    images = {path.name: np.load(path).astype(np.float32)[None] for path in sorted(folder.glob("*.npy"))}
    with connect() as c:
        print(c.submit("forward", images, np.stack([SOBEL, SOBEL.T])[:, None], padding="same", label="edges").id)


def fetch(job_id: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with connect() as c:
        job = c.job(job_id)
        for name, (down, across) in job.results(named=True):
            np.save(folder / name, np.hypot(down, across))
        job.delete()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("submit").add_argument("folder", type=Path)
    fetching = verbs.add_parser("fetch")
    fetching.add_argument("id")
    fetching.add_argument("folder", type=Path)
    given = parser.parse_args()
    submit(given.folder) if given.verb == "submit" else fetch(given.id, given.folder)


if __name__ == "__main__":
    main()
