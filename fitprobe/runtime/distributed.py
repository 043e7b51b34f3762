"""Identifies a process of a distributed job from the environment variables that its launcher sets."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")
_TASK_TYPES = ("chief", "worker", "ps", "evaluator")


def get_worker_name() -> str:
    """Return a name such as "worker 2" or "rank 0", or an empty string if the job is not distributed."""
    with suppress(KeyError, TypeError, ValueError):
        task = json.loads(os.environ["TF_CONFIG"])["task"]
        if task["type"] in _TASK_TYPES:
            return f"{task['type']} {int(task['index'])}"
    return next((f"rank {os.environ[name]}" for name in _RANK_VARIABLES if os.environ.get(name, "").isdecimal()), "")


def insert_worker_name(path: Path) -> Path:
    """Return trace.rank2.bin for trace.bin, unless the job has one process or the name has its number already."""
    role, _, number = get_worker_name().partition(" ")
    sizes = [os.environ.get(name, "") for name in _SIZE_VARIABLES]
    is_single_process = role == "rank" and not any(size.isdecimal() and int(size) > 1 for size in sizes)
    if not role or is_single_process or int(number) in map(int, re.findall(r"\d+", path.stem)):
        return path
    return path if path.exists() and not path.is_file() else path.with_stem(f"{path.stem}.{role}{number}")
