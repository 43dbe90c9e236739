"""A validated request, without its tensors' elements or ids. Requests repeat, so one of these serves many."""

from dataclasses import dataclass
from typing import NamedTuple

from convserve.core.dtypes import TensorSpec
from convserve.core.errors import InvalidArgumentError, TooLargeError
from convserve.core.messages import MAX_MESSAGE_BYTES
from convserve.core.units import format_bytes
from convserve.server.requests.operands import SourceKind

# The name of the tensor of ones that the gradient of the bias takes, which the server makes itself.
ONES = "ones"
# The name of the result of a call that has just one.
ONLY_RESULT = ""
# Leaves room in a reply for what is not a tensor's elements.
_MAX_INLINE_BYTES = MAX_MESSAGE_BYTES - 2**16


class TransferOptions(NamedTuple):
    """How a request's tensors travel."""

    # The name of each operand that the request gives, in the order of their chunks.
    sources: tuple[tuple[str, SourceKind], ...]
    # Whether the request is on a stream, which can carry chunks.
    streaming: bool
    # The results stay resident.
    keep: bool = False
    # The results are sent as numbers, not as bytes.
    as_values: bool = False


@dataclass(eq=False)
class PreparedRequest:
    """The task for a worker, and the host buffers that it needs: inline operands, chunked ones, then results."""

    # Pickled. Its operands are those in `used`, and then the results unless they are kept.
    task: bytes
    specs: dict[str, TensorSpec]
    used: tuple[str, ...]
    # By their field in a BackwardReply, their name in a program, or ONLY_RESULT.
    results: dict[str, TensorSpec]
    options: TransferOptions
    is_transfer: bool = False
    is_program: bool = False
    # The state of the program's file.
    program_stamp: tuple[int, ...] = ()
    operations: float = 0.0
    # The largest of a program's intermediate tensors.
    largest_inner_bytes: int = 0
    # The size of the batch, if each sample of the result depends on that sample of the first operand alone.
    separable_samples: int = 0
    # The algorithm's time on the device, once a request has reported it.
    expected_seconds: float | None = None
    # The serialised reply without statistics, where that is the same every time.
    constant_reply: bytes | None = None

    def __post_init__(self) -> None:
        specs, options, kinds = self.specs, self.options, dict(self.options.sources)
        chunked = [name for name, kind in kinds.items() if kind is SourceKind.CHUNKED]
        if chunked and not options.streaming:
            raise InvalidArgumentError(f"{chunked[0]} is chunked, which only Exchange allows")
        self._check_reply_fits()

        self.inline = [name for name in self.used if kinds.get(name, SourceKind.INLINE) is SourceKind.INLINE]
        resident = [name for name in self.used if kinds.get(name) is SourceKind.RESIDENT]
        self.resident_by_size = sorted(resident, key=lambda name: -specs[name].nbytes)
        on_host = [*self.inline, *chunked]
        self.input_buffer_count = len(on_host)
        input_sizes = [specs[name].nbytes for name in on_host]
        result_sizes = [] if options.keep else [spec.nbytes for spec in self.results.values()]
        self.buffer_sizes = input_sizes + result_sizes
        # For each of the task's operands, a resident operand's name or a buffer's index.
        self.operands: list[str | int] = [name if name in resident else on_host.index(name) for name in self.used]
        self.operands += range(len(on_host), len(self.buffer_sizes))

        tensors = (*(specs[name] for name in self.used), *self.results.values())
        self.largest_bytes = max(self.largest_inner_bytes, *(spec.nbytes for spec in tensors))
        self.largest_kept = max(self.results.values(), key=lambda spec: spec.nbytes) if options.keep else None
        self.received_bytes = sum(specs[name].nbytes for name in on_host if name != ONES)
        self.sent_bytes = sum(result_sizes)
        # Compute can overlap the upload if the batch arrives last, and little else must be uploaded for each part.
        self.can_overlap = bool(
            result_sizes
            and not options.as_values
            and chunked[-1:] == [self.used[0]]
            and 16 * sum(input_sizes[:-1]) <= input_sizes[-1]
        )

    def _check_reply_fits(self) -> None:
        _, streaming, keep, as_values = self.options
        if keep or (streaming and not as_values):
            return
        # A number takes 8 bytes.
        specs = self.results.values()
        nbytes = sum(spec.nbytes * 8 // spec.dtype.real.itemsize if as_values else spec.nbytes for spec in specs)
        if nbytes > _MAX_INLINE_BYTES:
            raise TooLargeError(
                f"the reply would take {format_bytes(nbytes)}, and one message holds "
                f"{format_bytes(MAX_MESSAGE_BYTES)}; receive it in chunks, on Exchange"
            )
