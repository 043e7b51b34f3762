"""Tells installed libraries from the user's own packages, by the metadata that an installer leaves beside them."""

import functools
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

_SITE_DIRECTORY_NAMES = ("site-packages", "dist-packages")


def find_installation_directory(filename: str) -> str:
    """Return the directory that the package of `filename` was installed into, or "" if it was not installed."""
    for name in _SITE_DIRECTORY_NAMES:
        if (index := filename.rfind(name + os.sep)) >= 0:
            return filename[: index + len(name) + 1]
    # As after `pip install --target`.
    directories = (os.path.join(os.path.abspath(entry), "") for entry in sys.path if type(entry) is str)
    return next(
        (
            directory
            for directory in directories
            if filename.startswith(directory) and filename.startswith(_list_installed_paths(directory, False))
        ),
        "",
    )


def is_installed_library(filename: str) -> bool:
    directory = find_installation_directory(filename)
    return bool(directory) and not filename.startswith(_list_installed_paths(directory, True))


@functools.cache
def _list_installed_paths(directory: str, only_local: bool) -> tuple[str, ...]:
    """Return the top-level files and directories that the distributions in `directory` have installed there."""
    names: set[str] = set()
    all_metadata = list(Path(directory).glob("*.dist-info"))
    for metadata in _select_local_packages(all_metadata) if only_local else all_metadata:
        with suppress(OSError, ValueError):
            rows = (metadata / "RECORD").read_text("utf-8").splitlines()
            names.update("".join(row.partition(",")[0].partition("/")[:2]) for row in rows)
    return tuple(directory + name.replace("/", os.sep) for name in names if name)


def _select_local_packages(all_metadata: list[Path]) -> list[Path]:
    """Return those that were installed from a local directory, repository or pure wheel, and not from an index."""
    urls: dict[Path, str] = {}
    for metadata in all_metadata:
        with suppress(OSError, ValueError, KeyError):
            url = json.loads((metadata / "direct_url.json").read_bytes())["url"]
            # conda's packages keep the directory in which they were built.
            if url.startswith("file:") and (metadata / "INSTALLER").read_bytes().strip() != b"conda":
                urls[metadata] = url
    # A directory with a binary wheel has the downloads for an offline installation.
    wheels = {metadata: url for metadata, url in urls.items() if url.endswith(".whl")}
    download_directories = {url.rpartition("/")[0] for url in wheels.values() if not url.endswith("-none-any.whl")}
    return [
        metadata
        for metadata, url in urls.items()
        if metadata not in wheels or url.rpartition("/")[0] not in download_directories
    ]
