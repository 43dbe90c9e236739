"""Makes a model's convolution modules compute with convserve."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from convserve.client.api import Client
from convserve.client.torch import functional
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import Precision, parse_choice

_Model = TypeVar("_Model", bound=nn.Module)
_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSED = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)


@dataclass(frozen=True)
class _Target:
    client: Client | None
    precision: str | None

    def __deepcopy__(self, memo: Any) -> Self:
        """Copies of a model share its client."""
        return self


def convert(model: _Model, *, client: Client | None = None, precision: str | None = None) -> _Model:
    """Makes the `nn.Conv1d` to `nn.ConvTranspose3d` in a model compute with convserve, in place. Returns the model.

    Classes, parameters, hooks and the state_dict stay as they are. A module that replaces PyTorch's method for its
    convolution (`_conv_forward`, or `forward` if transposed) is left alone.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"model is {type(model).__name__}; give a torch.nn.Module")
    if not (client is None or isinstance(client, Client)):
        raise InvalidArgumentError(f"client is {type(client).__name__}; give a Client")
    if precision is not None:
        parse_choice("precision", precision, Precision)
    target = _Target(client, precision)
    for module in model.modules():
        for kinds, name, replacement in _OVERRIDES:
            is_inherited = any(getattr(type(module), name, None) is getattr(kind, name) for kind in kinds)
            earlier = vars(module).get(name)
            if is_inherited and (earlier is None or getattr(earlier, "func", None) is replacement):
                _override(module, name, replacement, target)
    return model


def _override(module: Any, name: str, replacement: Callable[..., Tensor], target: _Target) -> None:
    """On the instance, since lazy modules and parametrizations change a module's class."""
    setattr(module, name, partial(replacement, module, target))
    module._replicate_for_data_parallel = partial(_replicate, module, name, replacement, target)


def _replicate(module: Any, *override: Any) -> Any:
    """A replica copies the module's attributes, and would otherwise compute with the original's weights."""
    replica = type(module)._replicate_for_data_parallel(module)
    _override(replica, *override)
    return replica


def _conv_forward(module: Any, target: _Target, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = module.padding
    if module.padding_mode != "zeros":
        input, padding = nn.functional.pad(input, module._reversed_padding_repeated_twice, module.padding_mode), 0
    geometry = module.stride, padding, module.dilation, module.groups
    function = _CONVOLUTIONS[len(module.kernel_size) - 1]
    return function(input, weight, bias, *geometry, client=target.client, precision=target.precision)


def _transposed_forward(module: Any, target: _Target, input: Tensor, output_size: list[int] | None = None) -> Tensor:
    if module.padding_mode != "zeros":
        raise InvalidArgumentError(f"padding_mode is {module.padding_mode!r}; a transposed convolution takes 'zeros'")
    rank, stride, padding, dilation = len(module.kernel_size), module.stride, module.padding, module.dilation
    extra = module._output_padding(input, output_size, stride, padding, module.kernel_size, rank, dilation)
    geometry = stride, padding, extra, module.groups, dilation
    function = _TRANSPOSED[rank - 1]
    return function(input, module.weight, module.bias, *geometry, client=target.client, precision=target.precision)


_OVERRIDES = (
    ((nn.Conv1d, nn.Conv2d, nn.Conv3d), "_conv_forward", _conv_forward),
    ((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), "forward", _transposed_forward),
)
