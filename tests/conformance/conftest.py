from contextlib import nullcontext

import pytest

from convserve.client import NoAlgorithmError
from tests.support.docs import table

ENGINES, *SUPPORT = table("docs/engines.md", "Feature")


@pytest.fixture
def served_or_refused(engine):
    """A context for work in a dtype. If the manual says that the engine lacks that, the work must be refused."""
    (support,) = (row[ENGINES.index(engine)] for row in SUPPORT if row[0] == "float64")

    def context(dtype):
        if support == "refused" and str(dtype).removeprefix("torch.") in ("float64", "complex128"):
            return pytest.raises(NoAlgorithmError, match=f"the {engine} engine .*does not compute in float64")
        return nullcontext()

    return context


@pytest.fixture
def widest(served_or_refused):
    """The widest real and complex dtypes that the engine serves."""
    has_float64 = isinstance(served_or_refused("float64"), nullcontext)
    return ("float64", "complex128") if has_float64 else ("float32", "complex64")
