"""An engine is one device and the kernel providers that run on it."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from convserve.core.problem import Problem
from convserve.server.common.engine_info import EngineInfo
from convserve.server.engines.base import NO_PURPOSE, Candidate, EngineError, Plan, Purpose, Recipe, Traits
from convserve.server.engines.device import Device
from convserve.server.engines.provider import KernelProvider

# The key of a recipe that names its provider. The main provider's recipes have none.
_PROVIDER_KEY = "library"


class Engine:
    """Shows its providers to the tuner as one. The first is the main provider, and gives the engine its name."""

    def __init__(self, device: Device, providers: Sequence[KernelProvider], traits: Traits) -> None:
        self.device = device
        self.providers = providers
        self.traits = traits
        versions = dict(device.versions)
        for provider in providers:
            versions.update(provider.versions)
        self.info = EngineInfo(
            providers[0].name, device.name, versions, device.processors, device.memory_bytes, device.device_count
        )
        for provider in providers:
            provider.start(self.info.fingerprint)

    def candidates(self, problem: Problem, workspace_limit: int, purposes: Purpose = NO_PURPOSE) -> list[Candidate]:
        """Lists the main provider's best candidate, then the other providers' few, and then its remaining ones."""
        asked = (each for each in self.providers if not each.gains_nothing_from & purposes)
        main, *others = (self._labelled(each, each.candidates(problem, workspace_limit)) for each in asked)
        return [*main[:1], *(candidate for listed in others for candidate in listed), *main[1:]]

    def variations(self, problem: Problem, recipe: Recipe) -> list[Candidate]:
        provider = self._provider_of(recipe)
        return self._labelled(provider, provider.variations(problem, recipe))

    def precompile(self, problem: Problem, recipe: Recipe) -> Future[None]:
        return self._provider_of(recipe).precompile(problem, recipe)

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        return self._provider_of(recipe).build(problem, recipe)

    def close(self) -> None:
        self.device.synchronize()
        for provider in reversed(self.providers):
            provider.close()
        self.device.close()

    def _labelled(self, provider: KernelProvider, candidates: list[Candidate]) -> list[Candidate]:
        if provider is self.providers[0]:
            return candidates
        return [replace(each, recipe={_PROVIDER_KEY: provider.name, **each.recipe}) for each in candidates]

    def _provider_of(self, recipe: Recipe) -> KernelProvider:
        name = recipe.get(_PROVIDER_KEY, self.providers[0].name)
        for provider in self.providers:
            if provider.name == name:
                return provider
        raise EngineError(f"the {self.info.name} engine has no kernel provider named {name!r}")
