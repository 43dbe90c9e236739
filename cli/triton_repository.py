"""Finds the models, versions and ONNX files in a folder that has the layout of Triton's model repository."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from convserve.cli.common import CommandError
from convserve.cli.triton_config import CONFIG_FILE, Warn
from convserve.protos.v1.triton_config_pb2 import ModelConfig, VersionPolicy

_MODEL_FILE = "model.onnx"
# Triton ignores a version with leading zeros.
_VERSION = re.compile("0|[1-9][0-9]*")
# Folders that archivers, Python and file systems leave behind.
_NOT_MODELS = ("__MACOSX", "__pycache__", "lost+found")


class ModelFolder(NamedTuple):
    path: Path
    # Set if a version's folder was named, which overrides the version policy.
    version: int | None = None

    @property
    def name(self) -> str:
        # Not Path.resolve: a model that is linked into a repository has the link's name.
        return Path(os.path.abspath(self.path)).name


def as_one_model(folder: Path) -> ModelFolder | None:
    """The model, if this is a model's folder or a version's, and None if it may be a repository."""
    versions, has_config = _versions(folder), (folder / CONFIG_FILE).exists()
    if versions and (has_config or any(any(each.glob("model.*")) for each in versions.values())):
        return ModelFolder(folder)
    # A repository's models may have numbers for names.
    if any(map(_has_versions, _subfolders(folder))):
        return None
    absolute = Path(os.path.abspath(folder))
    if not versions and _VERSION.fullmatch(absolute.name):
        return ModelFolder(folder.parent if folder.name == absolute.name else absolute.parent, int(absolute.name))
    return ModelFolder(folder) if versions or has_config else None


def list_models(repository: Path) -> list[ModelFolder]:
    folders = _subfolders(repository)
    if not any(_has_versions(each) or os.path.exists(each / CONFIG_FILE) for each in folders):
        raise CommandError(
            f"{repository} has no model in Triton's layout, MODEL/VERSION/{_MODEL_FILE} with a VERSION such as 1; "
            "name an ONNX file, a model's folder or a repository"
        )
    return list(map(ModelFolder, folders))


def find_file(model: ModelFolder, config: ModelConfig, warn: Warn) -> Path:
    """The ONNX file of the version that Triton would give a client that names none."""
    version = _choose_version(model.path, config.version_policy, warn) if model.version is None else model.version
    folder, name = model.path / str(version), config.default_model_filename or _MODEL_FILE
    # A model with its weights in other files may be a folder.
    if (folder / name).is_dir():
        folder, name = folder / name, _MODEL_FILE
    if not (folder / name).exists() and not (folder / name).is_symlink():
        if not (held := [each.name for each in _visible(folder)]):
            raise CommandError(f"{folder} is empty")
        if any(each.endswith(".onnx") for each in held):
            advice = f"rename the file, or name it as default_model_filename in {CONFIG_FILE}"
        else:
            advice = "only ONNX models can be loaded"
        raise CommandError(f"{folder} has no {name}, only {', '.join(held):.200}; {advice}")
    return folder / name


def _choose_version(folder: Path, policy: VersionPolicy, warn: Warn) -> int:
    versions = _versions(folder)
    for each in _subfolders(folder):
        if each not in versions.values() and re.search("[0-9]", each.name):
            warn(f"the folder {each.name} is ignored: a version's name is a number without leading zeros")
    if not versions:
        raise CommandError(f"it has no version's folder; the model belongs in {folder / '1' / _MODEL_FILE}")
    served = sorted(versions, reverse=True)
    if policy.HasField("specific"):
        served = [each for each in served if each in policy.specific.versions]
        if missing := sorted(set(policy.specific.versions) - versions.keys()):
            warn(f"version_policy names versions that have no folder: {', '.join(map(str, missing))}")
    elif not policy.HasField("all"):
        served = served[: policy.latest.num_versions if policy.HasField("latest") else 1]
    if not served:
        raise CommandError(f"version_policy selects none of its versions, {', '.join(map(str, sorted(versions)))}")
    if len(served) > 1:
        warn(f"version_policy selects {len(served)} versions, but a program has one; only {served[0]} is loaded")
    return served[0]


def _has_versions(folder: Path) -> bool:
    try:
        return bool(_versions(folder))
    except OSError:
        # The error is reported when this model is loaded, so that it does not stop the others.
        return False


def _versions(folder: Path) -> dict[int, Path]:
    return {int(each.name): each for each in _subfolders(folder) if _VERSION.fullmatch(each.name)}


def _subfolders(folder: Path) -> list[Path]:
    """A broken link counts, so that it is reported instead of an older version being loaded."""
    return [each for each in _visible(folder) if os.path.isdir(each) or not os.path.exists(each)]


def _visible(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if not each.name.startswith(".") and each.name not in _NOT_MODELS)
