"""Reads Triton's config.pbtxt, and turns its settings into a program's."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from google.protobuf import text_format

from convserve.cli.common import CommandError
from convserve.client import ProgramInfo
from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import shape_text
from convserve.core.graph_rules import MAX_WARM_SHAPES
from convserve.core.options import parse_max_batch
from convserve.protos.v1.triton_config_pb2 import Input, ModelConfig, Output

CONFIG_FILE = "config.pbtxt"
# Reports something that does not stop the load.
Warn = Callable[[str], None]

_MAX_ERROR_LENGTH = 200
_UNSUPPORTED = {
    "sequence_batching": "calls keep no state, and get no control inputs",
    "batch_input": "each call must send those inputs itself",
    "batch_output": "outputs are returned as the model computes them",
    "cc_model_filenames": "every GPU runs the same file",
    "model_operations": "custom operators are not loaded",
    "model_repository_agents": "the files are loaded as they are",
}


def read_config(folder: Path) -> ModelConfig:
    """The configuration in a model's folder, or an empty one if it has none."""
    path = folder / CONFIG_FILE
    if not (path.exists() or path.is_symlink()):
        return ModelConfig()
    try:
        return text_format.Parse(path.read_text(encoding="utf-8-sig"), ModelConfig())
    except UnicodeDecodeError:
        raise CommandError(f"{CONFIG_FILE} is not UTF-8 text; save it as UTF-8") from None
    except text_format.ParseError as error:
        raise CommandError(f"{CONFIG_FILE}:{_shortened(str(error))}") from None


def _shortened(message: str) -> str:
    """Keeps both ends: a parse error may quote a whole line between the position and the cause."""
    half = _MAX_ERROR_LENGTH // 2
    return message if len(message) <= _MAX_ERROR_LENGTH else f"{message[:half]} ... {message[-half:]}"


def check_backend(config: ModelConfig) -> None:
    if config.HasField("ensemble_scheduling") or config.platform == "ensemble":
        raise CommandError("it is an ensemble; only ONNX models can be loaded, so export its steps as one")
    for field, onnx in (("backend", "onnxruntime"), ("platform", "onnxruntime_onnx")):
        if (given := getattr(config, field)) not in ("", onnx):
            raise CommandError(f"its {field} is {given!r}; only ONNX models ({onnx!r}) can be loaded")


def max_batch_of(config: ModelConfig, warn: Warn) -> int | None:
    """None stands for the default."""
    if not config.HasField("max_batch_size") and _is_auto_completed(config):
        return None
    try:
        return parse_max_batch(config.max_batch_size or 1)
    except InvalidArgumentError as error:
        warn(f"max_batch_size is ignored: {error}")
        return None


def _is_auto_completed(config: ModelConfig) -> bool:
    """Whether Triton would find out from the model if it has a batch axis, instead of assuming that it has none."""
    return not (config.max_batch_size or (config.input and config.output))


def warm_of(config: ModelConfig, model_file: Path, warn: Warn) -> list[dict[str, Shape]]:
    """The input shapes of each distinct sample in `model_warmup`."""
    ranks = _input_ranks(model_file) if config.model_warmup and _is_auto_completed(config) else {}
    inputs = {each.name: each for each in config.input}
    calls: list[dict[str, Shape]] = []
    for sample in config.model_warmup:
        if not sample.batch_size:
            warn(f"model_warmup {sample.name!r} has no batch_size, so it is skipped, as in Triton")
            continue
        call = {}
        for name, tensor in sorted(sample.inputs.items()):
            shape = _reshaped(tuple(tensor.dims), inputs.get(name, Input()))
            lacks_batch = config.max_batch_size > 0 or len(shape) < ranks.get(name, 0)
            call[name] = (sample.batch_size, *shape) if lacks_batch else shape
        if call not in calls:
            calls.append(call)
    if len(calls) > MAX_WARM_SHAPES:
        warn(f"model_warmup has {len(calls)} shapes; only the first {MAX_WARM_SHAPES} are prepared")
    return calls[:MAX_WARM_SHAPES]


def _input_ranks(model_file: Path) -> dict[str, int]:
    # Imported here, since the onnx extra is optional.
    from convserve.client.onnx.model import declared_shape, open_model

    return {each.name: len(declared_shape(each)) for each in open_model(model_file).graph.input}


def _reshaped(dims: Shape, declared: Input) -> Shape:
    """The shape that the model gets. Each free size of a `reshape` is the next free size of the input."""
    if not declared.HasField("reshape"):
        return dims
    free = (size for size, wanted in zip(dims, declared.dims, strict=False) if wanted == -1)
    return tuple(next(free, -1) if size == -1 else size for size in declared.reshape.shape)


def describe_differences(config: ModelConfig, loaded: ProgramInfo) -> Iterator[str]:
    """What a client of the loaded program would find otherwise than the configuration says."""
    for field, _ in config.ListFields():
        if field.name in _UNSUPPORTED:
            yield f"{field.name} is ignored: {_UNSUPPORTED[field.name]}"
    for accelerator in config.optimization.execution_accelerators.gpu_execution_accelerator:
        mode = accelerator.parameters.get("precision_mode", "FP32")
        if mode != "FP32" and (mode, loaded.dtype) != ("FP16", "float16"):
            yield f"precision_mode {mode} is ignored: the program computes in {loaded.dtype} (--dtype)"
    for each in config.input:
        yield from _describe_tensor("input", each, loaded.inputs)
        if each.optional:
            yield f"optional is ignored: each call must send input {each.name!r}"
        if each.allow_ragged_batch:
            yield f"allow_ragged_batch is ignored: input {each.name!r} reaches the model as it is sent"
    for output in config.output:
        yield from _describe_tensor("output", output, loaded.outputs)
        if output.label_filename:
            yield f"label_filename is ignored: output {output.name!r} is returned as numbers"
    listed = {each.name for each in config.output}
    if listed and (others := [name for name in loaded.outputs if name not in listed]):
        yield f"the program also returns {', '.join(others)}, which {CONFIG_FILE} does not list"


def _describe_tensor(kind: str, tensor: Input | Output, shapes: Mapping[str, Shape]) -> Iterator[str]:
    if tensor.name not in shapes:
        yield f"{CONFIG_FILE} lists the {kind} {tensor.name!r}, but the model has {', '.join(shapes)}"
    elif tensor.HasField("reshape") and tensor.reshape.shape != tensor.dims:
        yield f"reshape is ignored: {kind} {tensor.name!r} has the model's shape, {shape_text(shapes[tensor.name])}"
