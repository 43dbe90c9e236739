"""Has this checkout's server write a state folder, and kills it in the middle of a job."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tifffile

from convserve.server.engines.kernel_cache import KernelCache
from tests.release import contents
from tests.support.faults import Saboteur
from tests.support.servers import eventually


def write_state(target):
    with tempfile.TemporaryDirectory() as scratch:
        state, saboteur = Path(scratch) / "state", Saboteur(Path(scratch))
        with contents.start_server(state, saboteur.environment) as server:
            write_cache_and_bar(server.client, saboteur)
            write_programs(server.client)
            write_jobs(server.client, saboteur)
            write_image_job(server, Path(scratch))
            server.kill()
        # The CPU engine compiles nothing.
        kernels = KernelCache(state / "kernels")
        with kernels.persisting():
            kernels.put(contents.KERNEL_KEY, contents.KERNEL)
        # The ballast is megabytes of random bytes, which a server makes again.
        shutil.copytree(state, target, ignore=shutil.ignore_patterns("ballast"))


def write_cache_and_bar(client, saboteur):
    contents.check_cached_problems(client)
    op, case = contents.CACHED[0]
    case.check(client, op, algo=case.tune(client, op)[1])
    saboteur.order(fault="segfault", batch=contents.BARRED.x[0], once=True)
    contents.BARRED.check(client, "forward")


def write_programs(client):
    for seed in (0, 1):
        client.load_program(contents.network(seed), name="replaced", tuning="off")
        client.load_program(contents.network(seed), name="removed")
    client.remove_program("removed")
    client.load_program(contents.network(2, "float16"), name="half", precision="direct", deterministic=True)
    batching = {"max_batch": contents.CAMERA_MAX_BATCH, "warm": [contents.CAMERA_INPUT.shape]}
    client.load_program(contents.camera_network(), name="camera", tuning="off", **batching)


def write_jobs(client, saboteur):
    w, pairs, options = contents.job_filter(), contents.job_items(), {"padding": 1, "tuning": "off"}
    inputs = [x for _, x in pairs]
    named = {"a": inputs[0], "misshapen": contents.values(0, 1, 5, 8), "b": inputs[1], "c": inputs[2]}
    client.submit("forward", named, w, key="done", label="May scans", **options).wait()
    client.submit("wgrad", pairs, w.shape, sum=True, key="summed", **options).wait()

    saboteur.order(fault="hang", batch=contents.HANGING_BATCH)
    # Each of the first two is tuned already, so both finish before the third stops the worker.
    job = client.submit("wgrad", contents.INTERRUPTED_ITEMS, w.shape, sum=True, key="interrupted", **options)
    eventually(lambda: job.status().finished == 2 and saboteur.victims()[1:])
    client.submit("dgrad", [(dy, w, x.shape) for dy, x in pairs], key="waiting", **options)
    client.submit("forward", inputs, w, key="cancelled", **options).cancel()
    client.submit(client.load_program(contents.one_output_network(), name="gone", tuning="off"), inputs, key="program")
    client.remove_program("gone")


def write_image_job(server, folder):
    """The command leaves notes with the job, from which `fetch` makes an image again."""
    tifffile.imwrite(image := folder / "image.tif", contents.IMAGE, resolution=contents.RESOLUTION)
    np.save(psf := folder / "psf.npy", contents.PSF)
    contents.job_command(server, "submit", "filter", image, "--w", psf, "--mode", "mirror", "--key", "image")
