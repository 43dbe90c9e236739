"""The node cases of the installed onnx package."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

pytestmark = pytest.mark.conformance

OPERATORS = ("Conv", "ConvTranspose", "ConvInteger", "Softmax", "LogSoftmax")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in load_model_tests(kind="node") if len(case.model.graph.node) == 1]


@pytest.mark.parametrize("operator", OPERATORS)
def test_every_case_of(client, served_or_refused, cases, operator):
    chosen = [case for case in cases if case.model.graph.node[0].op_type == operator]
    assert len(chosen) >= 2
    for case in chosen:
        node = case.model.graph.node[0]
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        for inputs, (expected,) in case.data_sets:
            with served_or_refused(expected.dtype):
                actual = run_node(client, operator, attributes, *inputs)
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
                np.testing.assert_allclose(actual, expected, case.rtol, case.atol, err_msg=case.name)


def run_node(client, operator, attributes, x, w=None, *rest):
    if w is None:
        return (client.softmax if operator == "Softmax" else client.log_softmax)(x, attributes.get("axis", -1))
    keywords = {
        "stride": attributes.get("strides"),
        "dilation": attributes.get("dilations"),
        "groups": attributes.get("group"),
        "padding": padding_of(attributes, x, w),
        # The cases compare element by element, exact zeros included.
        "precision": "direct",
    }
    if operator == "Conv":
        return client.forward(x, w, *rest, **keywords)
    if operator == "ConvInteger":
        return client.forward(*without_zero_points(x, w, *rest), **keywords)
    extra = attributes.get("output_padding", 0)
    if "output_shape" in attributes:
        natural = (np.array(x.shape[2:]) - 1) * attributes.get("strides", 1) + w.shape[2:]
        extra = attributes["output_shape"] - natural
    return client.conv_transpose(x, w, *rest, output_padding=extra, **keywords)


def padding_of(attributes, x, w):
    rule = attributes.get("auto_pad", b"NOTSET").decode()
    if rule != "SAME_LOWER":
        return {"NOTSET": attributes.get("pads"), "SAME_UPPER": "same", "VALID": "valid"}[rule]
    size, stride = np.array(x.shape[2:]), np.array(attributes.get("strides", 1))
    total = np.maximum((-(-size // stride) - 1) * stride + w.shape[2:] - size, 0)
    return [*(total - total // 2), *(total // 2)]


def without_zero_points(x, w, x_zero=0, w_zero=0):
    shifted = x.astype(int) - x_zero, w.astype(int) - np.reshape(w_zero, (-1, 1, 1, 1))
    assert all(np.array_equal(array, array.astype(np.int8)) for array in shifted)
    return [array.astype(np.int8) for array in shifted]
