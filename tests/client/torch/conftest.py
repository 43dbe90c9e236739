from functools import partial

import pytest
import torch


@pytest.fixture
def device(engine):
    torch.manual_seed(0)
    return "cuda" if engine == "cudnn" else "cpu"


@pytest.fixture
def randn(device):
    return partial(torch.randn, dtype=torch.float64, device=device)


@pytest.fixture
def calls(client, monkeypatch):
    """The name and keywords of each convolution that the client computes."""
    made = []

    def spy(name, method, *operands, **keywords):
        made.append((name, keywords))
        return method(*operands, **keywords)

    for name in ("forward", "dgrad", "wgrad"):
        monkeypatch.setattr(client, name, partial(spy, name, getattr(client, name)))
    return made


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return partial(torch.compile, fullgraph=True)
