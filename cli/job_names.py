"""The paths of a job's results. Names come from whoever submitted the job, and are not trusted."""

import re
import unicodedata

from convserve.cli import images

_ARRAY_SUFFIX = re.compile(r"\.(npy|npz|safetensors)(?=:|$)", re.IGNORECASE)
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff<>"|?*]')
_WINDOWS_DEVICE = re.compile(r"(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))", re.IGNORECASE)
_MAX_PART_BYTES = 200


class UniqueStems:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, item: int, stem: str, suffix: str) -> str:
        """Each item asks once, in order, so that it gets the same stem every time."""
        stem = stem or str(item)
        while (name := folded(stem + suffix)) in self._taken:
            stem = f"{stem}~{item}"
        self._taken.add(name)
        return stem


def stem_of(name: str, is_image: bool = False) -> str:
    """A relative path with no suffix. It may be empty."""
    name = name.removesuffix(images.suffix_of(name)) if is_image else name
    return "/".join(_safe(part) for part in re.split(r"[/\\:]", _ARRAY_SUFFIX.sub("", name)) if part.strip(". "))


def folded(name: str) -> str:
    """Equal for the names that many file systems take for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def _safe(part: str) -> str:
    """Not hidden, no device, and never the name of another item's file."""
    part = _UNSAFE.sub("_", part).strip(". ").encode()[:_MAX_PART_BYTES].decode(errors="ignore")
    return re.sub(r"(?i)\.npy$", "_npy", f"_{part}" if _WINDOWS_DEVICE.match(part) else part)
