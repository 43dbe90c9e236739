"""The HIP double notices what it is there to notice."""

import signal

import pytest

from tests.miopen import experiments


def test_proper_use_draws_no_complaint(experiment):
    done = experiment(experiments.misuse, "nothing")
    assert (done.status, done.result, done.complaints) == (0, None, [])


@pytest.mark.parametrize(
    ("how", "error", "complaint"),
    [
        ("host memory in a kernel", "EngineError", "which is not device memory"),
        ("host memory in a copy", "EngineError", "are not device memory"),
        ("host memory in a fill", "EngineError", "are not device memory"),
        ("device memory as the host's", "EngineError", "are not host memory"),
        ("a copy past the end", "EngineError", "4096 bytes at"),
        ("leaking memory", None, "leak: 1 allocations"),
        ("leaking a handle", None, "leak: 1 modules"),
        ("leaking a stream", None, "leak: 1 streams"),
    ],
)
def test_misuse_is_reported(experiment, how, error, complaint):
    done = experiment(experiments.misuse, how)
    assert done.result == error
    assert complaint in done.complaints[0]


def test_kernel_that_it_cannot_run_is_a_fault(experiment):
    done = experiment(experiments.misuse, "a kernel for matrix cores", **experiments.GPU_ONLY)
    assert any("implicit_gemm" in each and "cannot run on the CPU" in each for each in done.complaints)


@pytest.mark.parametrize("how", ["reading device memory", "a kernel past the end"])
def test_stray_access_ends_the_process(experiment, how):
    assert -experiment(experiments.misuse, how).status in (signal.SIGSEGV, signal.SIGBUS)


def test_work_waits_until_it_is_synchronised_with(experiment):
    assert experiment(experiments.download_before_and_after_synchronising).result == [0, 7]
