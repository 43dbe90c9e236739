"""ONNX's own node cases, for every operator that a program can hold; and random graphs against ONNX Runtime."""

import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from convserve.client import InvalidArgumentError
from convserve.client.onnx.operators import CONVERTERS
from tests.support.random_onnx import RandomGraph, assert_like, run_onnxruntime

pytestmark = pytest.mark.conformance

# From this position on, an operator's inputs are weights or sizes, and are made constants of the model.
CONSTANT_FROM = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "Dropout"), 1),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Split", "Gather", "Pad"), 1),
    **dict.fromkeys(("Resize", "Upsample", *(name for name in CONVERTERS if name.startswith("Reduce"))), 1),
}
# Every case that is left out, by a pattern of its name, and why. The first group is refused when it is loaded.
REFUSED = {
    r"uint32|uint64|string|FLOAT8|FLOAT6|FLOAT4|INT4|INT2|UINT2|e8m0": "a program has no such dtype",
    r"identity_(sequence|opt)": "a program has only tensors",
    r"^(range|constantofshape)_": "its inputs must come from shapes; the tests of exported networks have that",
    r"training_mode|training_dropout": "programs are for inference",
    r"maxpool_with_argmax|dropout_default_mask": "only a node's first output can be used",
    r"resize_tf_crop|resize_.*_not_(larger|smaller)": "a Resize may neither crop nor keep the aspect ratio",
    r"gemm_linear_empty_features": "a layer may not be empty",
    r"reshape_allowzero": "a reshape may not make an empty tensor",
}
NOT_RUN = {
    r"empty_set|split_zero_size": "only an input's first axis may be empty",
    r"resize_downsample_scales_(linear|cubic)_align_corners": "PyTorch and ONNX Runtime round the size first, as we do",
    r"count_include_pad_is_1_ceil_mode_is_True": "unlike PyTorch and ONNX Runtime, it counts past the padding",
}
# Its cases also ask for the mean and the deviation, which only training needs.
FIRST_OUTPUT_ONLY = ("LayerNormalization",)


@cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return [case for case in cases if case.model and len(case.model.graph.node) == 1]


def is_in(exclusions, case):
    return any(re.search(pattern, case.name.removeprefix("test_")) for pattern in exclusions)


def as_array(given):
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)


@pytest.mark.slow
@pytest.mark.parametrize("operator", sorted(CONVERTERS))
def test_onnxs_own_cases(any_client, load, operator):
    cases = [case for case in all_cases() if case.model.graph.node[0].op_type == operator]
    assert cases
    for case in (each for each in cases if not is_in(NOT_RUN, each)):
        model, (inputs, expected) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets[0]
        # An operator that has never changed is tested in the first opset, which is too old to be read.
        model.opset_import[0].version = max(model.opset_import[0].version, 7)
        count = CONSTANT_FROM.get(operator, len(inputs))
        for value, array in list(zip(model.graph.input, inputs, strict=True))[count:]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(array), value.name))
        if operator in FIRST_OUTPUT_ONLY:
            del model.graph.output[1:]
            expected = expected[:1]
        if is_in(REFUSED, case):
            with pytest.raises(InvalidArgumentError):
                load(any_client, model)
            continue
        try:
            results = load(any_client, model, tuning="off", precision="direct")(*map(as_array, inputs[:count]))
        except InvalidArgumentError as error:
            pytest.fail(f"{case.name}: {error}")
        for got, want in zip(results if len(expected) > 1 else [results], map(as_array, expected), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), case.name
            if want.dtype.kind in "iub":
                np.testing.assert_array_equal(got, want, case.name)
            else:
                # The cases round each step of a 16-bit computation, and we round once.
                tolerance = {"float16": 2e-3, "bfloat16": 2e-2}.get(want.dtype.name, case.rtol)
                np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), tolerance, 1e-5, err_msg=case.name)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 120))])
def test_random_graph_agrees_with_onnx_runtime(any_client, load, seed):
    graph = RandomGraph(seed, steps=14 if seed % 4 else 30)
    program = load(any_client, graph.model, tuning="off", precision="direct")
    assert_like(program(graph.x), run_onnxruntime(graph.model, graph.x))
