"""Seeded random ONNX graphs, and what ONNX Runtime makes of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

SMOOTH = ("Relu", "Sigmoid", "Tanh", "Abs", "Neg", "Erf", "Softplus", "HardSwish", "HardSigmoid", "Elu", "Gelu", "Sin")
COORDINATES = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel")
MAX_ELEMENTS = 60_000


def run_onnxruntime(model, *arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)})


class RandomGraph:
    """Each step tries an operator on recent tensors. ONNX's shape inference says whether it fits."""

    def __init__(self, seed, steps=14):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], []
        sizes = self.pick((8, 12), (5, 7), (16, 16), (24,), (4, 6, 8), (70, 66))
        self.x = self.rng.standard_normal((self.pick(1, 2, 3), self.pick(3, 8, 12), *sizes), "f4")
        self.shapes, self.types = {"x": self.x.shape}, {}
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while len(self.nodes) < steps:
            names = list(self.shapes)
            self.pick(*kinds, self.add_binary, self.add_conv)(self.pick(*names[-2:], names[-1], self.pick(*names)))
        used = {name for node in self.nodes for name in node.input}
        ends = [helper.make_empty_tensor_value_info(name) for name in self.shapes if name not in used]
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.x.shape)
        graph = helper.make_graph(self.nodes, "random", [x], ends, self.constants)
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def axis(self, x):
        return int(self.rng.integers(-len(self.shapes[x]), len(self.shapes[x])))

    def axes(self, x):
        rank = len(self.shapes[x])
        return self.rng.permutation(rank)[: self.rng.integers(1, rank + 1)].tolist()

    def floats(self, *shape):
        return self.rng.standard_normal(shape, "f4")

    def node(self, operator, *inputs, outputs=1, **attributes):
        names, arrays = [], {}
        for given in inputs:
            names.append(given if isinstance(given, str) else f"c{len(self.constants) + len(arrays)}")
            if not isinstance(given, str):
                arrays[names[-1]] = numpy_helper.from_array(np.asarray(given), names[-1])
        results = [f"t{len(self.nodes)}_{at}" for at in range(outputs)]
        node = helper.make_node(operator, names, results, **attributes)
        types = {name: helper.make_tensor_type_proto(1, shape) for name, shape in self.shapes.items()}
        types |= {name: helper.make_tensor_type_proto(each.data_type, each.dims) for name, each in arrays.items()}
        try:
            inferred = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(operator, 20), node, types, arrays)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return None
        shapes = {name: tuple(dim.dim_value for dim in inferred[name].tensor_type.shape.dim) for name in results}
        if not all(
            1 <= len(each) <= 6 and min(each) > 0 and np.prod(each) <= 3 * MAX_ELEMENTS for each in shapes.values()
        ):
            return None
        self.nodes.append(node)
        self.constants += arrays.values()
        self.shapes |= shapes
        return results[0]

    def add_unary(self, x):
        self.node(self.pick(*SMOOTH), x)

    def add_binary(self, x):
        constant = self.floats(*(self.pick(1, size) for size in self.shapes[x][self.rng.integers(3) :]))
        other = self.pick(constant, self.pick(*self.shapes), self.pick(*self.shapes))
        self.node(self.pick("Add", "Add", "Sub", "Mul", "Max", "Min"), *(x, other)[:: self.pick(1, -1)])

    def add_conv(self, x):
        if 3 <= (rank := len(self.shapes[x])) <= 5 and (channels := self.shapes[x][1]) <= 64:
            taps, groups = self.pick(1, 3), self.pick(1, 1, channels)
            w = self.floats(
                channels if groups > 1 else self.pick(channels, 8), channels // groups, *[taps] * (rank - 2)
            )
            self.node(
                "Conv", x, w / w[0].size ** 0.5, self.floats(len(w)), pads=[taps // 2] * (2 * rank - 4), group=groups
            )

    def add_matmul(self, x):
        if (size := self.shapes[x][-1]) <= 256:
            self.node("MatMul", x, self.floats(size, self.pick(size, 8)) / size**0.5)

    def add_pool(self, x):
        if 3 <= (rank := len(self.shapes[x])) <= 5:
            pads = [1] * (2 * rank - 4)
            self.node(self.pick("MaxPool", "AveragePool"), x, kernel_shape=[3] * (rank - 2), pads=pads)

    def add_transpose(self, x):
        self.node("Transpose", x, perm=self.rng.permutation(len(self.shapes[x])).tolist())

    def add_reshape(self, x):
        rest, shape = int(np.prod(self.shapes[x])), []
        for _ in range(self.rng.integers(1, 5)):
            shape.append(self.pick(*(size for size in range(1, 17) if rest % size == 0)))
            rest //= shape[-1]
        self.node("Reshape", x, self.rng.permutation([*shape, -1]))

    def add_slice(self, x):
        axes = self.axes(x)[:2]
        bounds = [self.pick((0, 2**40, 2), (1, -1, 1), (-1, -(2**40), -1), (2, 6, 1), (-3, 0, -2)) for _ in axes]
        starts, ends, steps = zip(*bounds, strict=True)
        self.node("Slice", x, starts, ends, axes, steps)

    def add_split(self, x):
        if (size := self.shapes[x][axis := self.axis(x)]) > 1:
            self.node("Split", x, [first := int(self.rng.integers(1, size)), size - first], axis=axis, outputs=2)

    def add_concat(self, x):
        axis = self.pick(1, self.axis(x)) % len(self.shapes[x])
        rest = self.shapes[x][:axis], self.shapes[x][axis + 1 :]
        fitting = [name for name, shape in self.shapes.items() if (shape[:axis], shape[axis + 1 :]) == rest]
        self.node("Concat", x, *(self.pick(*fitting) for _ in range(self.pick(1, 2, 5))), axis=axis)

    def add_gather(self, x):
        size = self.shapes[x][axis := self.axis(x)]
        self.node("Gather", x, self.rng.integers(-size, size, self.pick((), (3,), (2, 4))), axis=axis)

    def add_pad(self, x):
        axes, mode = self.axes(x)[:2], self.pick("constant", "constant", "reflect", "edge", "wrap")
        amounts = [int(self.rng.integers(min(self.shapes[x][axis], 9))) for axis in axes * 2]
        self.node("Pad", x, amounts, np.float32(self.pick(0, 1.5)), axes, mode=mode)

    def add_expand(self, x):
        self.node("Expand", x, [self.pick(1, 4) if size == 1 else 1 for size in self.shapes[x]])

    def add_resize(self, x):
        if len(shape := self.shapes[x]) == 4:
            sizes = [*shape[:2], *(self.pick(2 * size, size + 3, size // 2 + 2) for size in shape[2:])]
            mode, coordinates = self.pick("linear", "cubic"), self.pick(*COORDINATES)
            self.node("Resize", x, "", "", sizes, mode=mode, coordinate_transformation_mode=coordinates)
        self.node("Resize", x, "", np.float32([self.pick(1, 1, 2, 0.5) for _ in shape]), nearest_mode="floor")

    def add_depth_to_space(self, x):
        if len(self.shapes[x]) == 4 and self.shapes[x][1] % 4 == 0:
            self.node("DepthToSpace", x, blocksize=2, mode=self.pick("DCR", "CRD"))

    def add_reduction(self, x):
        operator = self.pick("ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp")
        self.node(operator, x, self.axes(x)[:3], keepdims=self.pick(0, 1, 1))

    def add_softmax(self, x):
        self.node(self.pick("Softmax", "LogSoftmax"), x, axis=self.axis(x))

    def add_normalisation(self, x):
        shape, axis = self.shapes[x], self.axis(x)
        # The epsilon keeps a row of nearly equal values from magnifying their rounding.
        if len(shape) > 2 and self.pick(0, 1):
            self.node("InstanceNormalization", x, self.floats(shape[1]), self.floats(shape[1]), epsilon=0.1)
        else:
            scale, bias = self.floats(2, *shape[axis:])
            self.node("LayerNormalization", x, scale, bias, axis=axis, epsilon=0.1)


def assert_like(results, expected, tolerance=2e-4):
    for got, want in zip(results if isinstance(results, tuple) else (results,), expected, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got.astype("f8"), want, tolerance, tolerance * max(np.abs(want).max(), 1))
