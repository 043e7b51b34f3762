"""Describes the machine and the package versions that the results apply to."""

import platform
from importlib import metadata

import psutil

from benchmarks.options import Options
from benchmarks.section import Section, format_table
from benchmarks.tools import TOOLS


def get_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_environment(options: Options) -> Section:
    packages = [
        "tensorflow",
        "keras",
        "torch",
        "jax",
        "numpy",
        *filter(None, (TOOLS[name].package for name in options.tools)),
    ]
    memory_gigabytes = psutil.virtual_memory().total / 1e9
    properties = {
        "machine": f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} cores, {memory_gigabytes:.0f} GB",
        "Python": platform.python_version(),
        **{package: get_version(package) or "not installed" for package in packages},
    }
    return Section(f"## Environment\n\n{format_table(['Part', 'Version'], properties.items())}", properties)
