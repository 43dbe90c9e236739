import sys

if "convserve.server.worker" in sys.orig_argv:
    from tests.support.simulated_gpu import share_the_cpu

    share_the_cpu()
