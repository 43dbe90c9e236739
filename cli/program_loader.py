"""Loads an ONNX file or a Triton model's folder with the options of `program load`."""

import re
from dataclasses import dataclass
from pathlib import Path

from convserve.cli import common, triton_config
from convserve.cli.common import CommandError
from convserve.cli.triton_repository import ModelFolder, find_file
from convserve.client import Client, ConvError, InvalidArgumentError, ProgramInfo
from convserve.client.common.keywords import LoadKeywords
from convserve.client.programs.store import describe_replacement, name_of_file
from convserve.core.extras import install_command
from convserve.core.graph import check_program_name


class ModelError(CommandError):
    """One model's failure, after which a repository's other models can still be loaded."""


@dataclass
class Loader:
    client: Client
    name: str | None
    dtype: str | None
    # They override a model's configuration.
    keywords: LoadKeywords

    def __post_init__(self) -> None:
        self._before = self.client.programs()

    def load_file(self, file: Path) -> ProgramInfo:
        try:
            return self._load(file, name_of_file(file) if self.name is None else self.name, self.keywords)
        except ImportError as error:
            raise CommandError(str(error)) from None

    def load_folder(self, folder: ModelFolder) -> tuple[ProgramInfo, Path]:
        """Also returns the file that was chosen."""
        try:
            return self._load_folder(folder)
        except ImportError:
            raise CommandError(f"reading ONNX needs the onnx extra: {install_command('onnx')}") from None
        except (CommandError, ConvError, OSError) as error:
            raise ModelError(f"{folder.name} is not loaded: {error}") from None

    def _load_folder(self, folder: ModelFolder) -> tuple[ProgramInfo, Path]:
        def warn(text: str) -> None:
            common.warn(f"{folder.name}: {text}")

        config = triton_config.read_config(folder.path)
        triton_config.check_backend(config)
        file = find_file(folder, config, warn)
        name = check_program_name(folder.name if self.name is None else self.name)
        if self.name is None and config.name not in ("", name):
            warn(f"the name {config.name!r} in {triton_config.CONFIG_FILE} is ignored: a model has its folder's name")
        keywords = self.keywords.copy()
        if "max_batch" not in keywords:
            keywords["max_batch"] = triton_config.max_batch_of(config, warn)
        if "warm" not in keywords:
            keywords["warm"] = triton_config.warm_of(config, file, warn)
        try:
            info = self._load(file, name, keywords)
        except InvalidArgumentError as error:
            # The SDK's message names its own keyword, which this user never gave.
            if "warm" not in self.keywords and re.search(r"\bwarm (does|names)", str(error)):
                raise CommandError(f"{error} (warm comes from model_warmup in {triton_config.CONFIG_FILE})") from None
            raise
        for difference in triton_config.describe_differences(config, info):
            warn(difference)
        return info, file

    def _load(self, file: Path, name: str, keywords: LoadKeywords) -> ProgramInfo:
        info = self.client.load_onnx(file, name=name, dtype=self.dtype, **keywords).info
        if notice := describe_replacement(self._before, info):
            common.warn(f"{notice} (--name)")
        return info
