"""The asyncio client. Each method runs `Client`'s own on a thread, and aborts it if the task is cancelled."""

import asyncio
import functools
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from convserve.client.api import Client, connect
from convserve.client.calls.gpu_call import arrays_in
from convserve.client.common.cancellation import CancelScope
from convserve.client.common.config import ConnectKeywords
from convserve.client.common.keywords import LoadKeywords, ProgramKeywords, SubmitKeywords, parse_timeout
from convserve.client.common.results import JobStatus, ProgramInfo
from convserve.client.gpu.array import on_gpu
from convserve.client.jobs.job import Job, JobFailure
from convserve.client.programs.graph import Graph
from convserve.client.programs.program import Program
from convserve.core.errors import DeadlineExceededError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MAX_CONCURRENT_CALLS = 64


def _awaitable(
    method: Callable[Concatenate[Client, _Arguments], _Result],
) -> Callable[Concatenate["AsyncClient", _Arguments], Coroutine[Any, Any, _Result]]:
    @functools.wraps(method)
    async def wrapper(self: "AsyncClient", *arguments: Any, **keywords: Any) -> Any:
        return await self._call(functools.partial(method, self._client, *arguments), keywords)

    return wrapper  # type: ignore[return-value]


def _on_current_streams(work: "functools.partial[_Result]") -> Callable[[], _Result]:
    """Each thread has current streams of its own, and the arguments are in order with this thread's."""
    arguments = (each for given in (*work.args, *work.keywords.values()) for each in arrays_in(given))
    arrays = filter(None, (on_gpu("an operand", each) for each in arguments))
    streams = {each.library: each.library.current_stream(each.ordinal) for each in arrays}

    def run() -> _Result:
        with ExitStack() as entered:
            for stream in streams.values():
                entered.enter_context(stream)
            return work()

    return run if streams else work


class AsyncClient:
    """Made by `connect_async`. Calls may be awaited concurrently."""

    def __init__(self, client: Client, timeout: float | None) -> None:
        self._client = client
        self._timeout = timeout
        # By process id: a forked child has none of its parent's threads.
        self._executors: dict[int, ThreadPoolExecutor] = {}

    @property
    def address(self) -> str:
        return self._client.address

    forward = _awaitable(Client.forward)
    dgrad = _awaitable(Client.dgrad)
    wgrad = _awaitable(Client.wgrad)
    backward = _awaitable(Client.backward)
    conv_transpose = _awaitable(Client.conv_transpose)
    softmax = _awaitable(Client.softmax)
    log_softmax = _awaitable(Client.log_softmax)
    put = _awaitable(Client.put)
    fetch = _awaitable(Client.fetch)
    free = _awaitable(Client.free)
    empty = _awaitable(Client.empty)
    tune = _awaitable(Client.tune)
    info = _awaitable(Client.info)
    jobs = _awaitable(Client.jobs)
    programs = _awaitable(Client.programs)
    remove_program = _awaitable(Client.remove_program)

    async def load_program(self, graph: Graph, *, name: str, **keywords: Unpack[LoadKeywords]) -> "AsyncProgram":
        work = functools.partial(self._client.load_program, graph, name=name)
        return AsyncProgram(self, await self._call(work, dict(keywords)))

    async def load_onnx(
        self, model: Any, *, name: str | None = None, dtype: Any = None, **keywords: Unpack[LoadKeywords]
    ) -> "AsyncProgram":
        work = functools.partial(self._client.load_onnx, model, name=name, dtype=dtype)
        return AsyncProgram(self, await self._call(work, dict(keywords)))

    async def program(self, name: str, *, version: int | None = None, timeout: float | None = None) -> "AsyncProgram":
        work = functools.partial(self._client.program, name, version=version)
        return AsyncProgram(self, await self._call(work, {"timeout": timeout}))

    async def submit(
        self, op: "str | AsyncProgram", items: Iterable[Any], *shared: Any, **keywords: Unpack[SubmitKeywords]
    ) -> "AsyncJob":
        work = op._program if isinstance(op, AsyncProgram) else op
        return AsyncJob(self, await self._run(functools.partial(self._client.submit, work, items, *shared, **keywords)))

    async def job(self, job_id: str) -> "AsyncJob":
        return AsyncJob(self, await self._run(functools.partial(self._client.job, job_id)))

    async def close(self) -> None:
        # This does not use the calls' executor, whose threads may all be waiting for the client to close.
        await asyncio.to_thread(self._client.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"AsyncClient({self.address!r})"

    async def _call(self, method: Callable[..., Any], keywords: dict[str, Any]) -> Any:
        timeout, on_stats = parse_timeout(keywords.get("timeout")) or self._timeout, keywords.get("on_stats")
        # The stats are collected on the thread, so that `on_stats` can be called on the event loop.
        all_stats: list[Any] = []
        if callable(on_stats):
            keywords["on_stats"] = all_stats.append
        result = await self._run(_on_current_streams(functools.partial(method, **keywords)), timeout)
        if callable(on_stats):
            for stats in all_stats:
                on_stats(stats)
        return result

    async def _run(self, work: Callable[[], _Result], timeout: float | None = None) -> _Result:
        if os.getpid() not in self._executors:
            self._executors = {os.getpid(): ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "convserve-async")}
        scope = CancelScope()
        future = self._executors[os.getpid()].submit(scope.run, work)
        try:
            # The timeout includes the wait for a free thread.
            async with asyncio.timeout(timeout) as limit:
                result: _Result = await asyncio.wrap_future(future)
        except BaseException:
            if not future.done() and scope.cancel():
                # Nothing may touch the caller's arrays once the call has ended.
                with suppress(Exception):
                    await asyncio.wrap_future(future)
            if limit.expired():
                raise DeadlineExceededError(
                    f"the call to {self.address} outlasted its timeout of {timeout:g} s"
                ) from None
            raise
        return result


class AsyncProgram:
    """`Program` for asyncio."""

    def __init__(self, client: AsyncClient, program: Program) -> None:
        self._client = client
        self._program = program

    @property
    def name(self) -> str:
        return self._program.name

    @property
    def info(self) -> ProgramInfo:
        return self._program.info

    async def __call__(self, *inputs: Any, **keywords: Unpack[ProgramKeywords]) -> Any:
        return await self._client._call(functools.partial(self._program, *inputs), dict(keywords))

    def __repr__(self) -> str:
        return f"Async{self._program!r}"


class AsyncJob:
    """`Job` for asyncio."""

    def __init__(self, client: AsyncClient, job: Job) -> None:
        self._run = client._run
        self._job = job

    @property
    def id(self) -> str:
        return self._job.id

    async def status(self) -> JobStatus:
        return await self._run(self._job.status)

    async def wait(
        self, *, timeout: float | None = None, on_progress: Callable[[JobStatus], object] | None = None
    ) -> JobStatus:
        return await self._run(functools.partial(self._job.wait, timeout=timeout, on_progress=on_progress))

    async def results(self, *, start: int = 0, errors: str = "raise", named: bool = False) -> AsyncIterator[Any]:
        results = await self._run(functools.partial(self._job.results, start=start, errors=errors, named=named))
        while (result := await self._run(functools.partial(next, results, None))) is not None:
            yield result

    async def failures(self) -> list[JobFailure]:
        return await self._run(self._job.failures)

    async def cancel(self) -> JobStatus:
        return await self._run(self._job.cancel)

    async def delete(self) -> None:
        await self._run(self._job.delete)

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"


def connect_async(address: str | Sequence[str] | None = None, **keywords: Unpack[ConnectKeywords]) -> AsyncClient:
    """`connect` for asyncio. The client connects on its first call."""
    return AsyncClient(connect(address, **keywords), parse_timeout(keywords.get("timeout")))
