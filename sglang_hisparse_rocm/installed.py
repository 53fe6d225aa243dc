"""What can be learnt about the installed SGLang without the seconds that importing it takes."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path


def package_dir(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    folders = (spec and spec.submodule_search_locations) or ()
    return next(map(Path, folders), None)


@functools.cache
def sglang_source(pattern: str) -> str:
    """The text of the files that match; empty where SGLang, or those files, are absent."""
    root = package_dir("sglang")
    paths = sorted(root.glob(pattern)) if root else []
    return "".join(path.read_text(encoding="utf-8", errors="replace") for path in paths)
