"""A PyTorch module as a program, which takes and returns tensors."""

import hashlib
import re
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.utils import _pytree

from convserve.client.api import Client
from convserve.client.common.keywords import LoadKeywords, check_keywords
from convserve.client.local_server import default_client
from convserve.client.programs.program import Program
from convserve.client.torch.kernels import is_taken_by_sdk, to_tensor
from convserve.core.dtypes import DType
from convserve.core.errors import InvalidArgumentError
from convserve.core.extras import install_command


class RemoteModule:
    """Call it as the module. It has no gradients."""

    def __init__(self, program: Program, exported: torch.export.ExportedProgram) -> None:
        self.program = program
        self._results = exported.call_spec.out_spec
        # A result that is None is no output of the program.
        self._is_none = [each is None for each in exported.graph_signature.user_outputs]

    def __call__(self, *inputs: Tensor, timeout: float | None = None) -> Any:
        """Floating-point inputs are cast to the program's dtype. The results are on the first input's device."""
        dtypes = self.program.info.input_dtypes.values()
        if len(inputs) != len(dtypes) or not all(isinstance(each, Tensor) for each in inputs):
            given = ", ".join(type(each).__name__ for each in inputs) or "nothing"
            raise InvalidArgumentError(f"{self.program.name} takes {len(dtypes)} tensors, but was given {given}")
        device = inputs[0].device if is_taken_by_sdk(inputs[0]) else "cpu"
        sent = (
            x.detach().to(
                device, getattr(torch, dtype) if x.is_floating_point() and DType(dtype).is_real_float else None
            )
            for x, dtype in zip(inputs, dtypes, strict=True)
        )
        results = self.program(*sent, timeout=timeout)
        tensors = (to_tensor(each, inputs[0]) for each in (results if isinstance(results, tuple) else [results]))
        return _pytree.tree_unflatten([None if is_none else next(tensors) for is_none in self._is_none], self._results)


def load(
    module: torch.nn.Module,
    *examples: Tensor,
    name: str | None = None,
    dtype: Any = None,
    dynamic_shapes: Any = None,
    client: Client | None = None,
    **keywords: Unpack[LoadKeywords],
) -> RemoteModule:
    """Exports the module on the example inputs, and loads it as `Client.load_onnx` does.

    `dynamic_shapes` is `torch.onnx.export`'s. The default name is the module's class and a digest of its content.
    """
    check_keywords("load", keywords, LoadKeywords)
    if not (isinstance(module, torch.nn.Module) and examples and all(isinstance(each, Tensor) for each in examples)):
        raise InvalidArgumentError("load() takes a torch.nn.Module, and then an example tensor for each of its inputs")
    if any(part.training for part in module.modules()):
        raise InvalidArgumentError("the module, or a part of it, is in training mode; call eval() on it first")
    try:
        exported = torch.onnx.export(module, examples, dynamo=True, dynamic_shapes=dynamic_shapes, verbose=False)
    except ModuleNotFoundError as error:
        raise ImportError(f"exporting needs the torch extra: {install_command('torch')}", name=error.name) from error
    assert exported is not None and exported.exported_program is not None
    model = exported.model_proto
    if name is None:
        digest = hashlib.sha256(model.SerializeToString() + str(dtype).encode()).hexdigest()[:12]
        name = f"{re.sub('[^A-Za-z0-9]', '', type(module).__name__)[:64] or 'module'}-{digest}"
    program = (client or default_client(examples[0])).load_onnx(model, name=name, dtype=dtype, **keywords)
    return RemoteModule(program, exported.exported_program)
