"""Builds the first record of a trace: the script, the process and its memory limit."""

import os
import sys
import time
from itertools import dropwhile

from fitprobe.collectors.memory_limit import read_memory_limit
from fitprobe.runtime.distributed import get_worker_name
from fitprobe.runtime.source_lines import escape_surrogates, format_filename
from fitprobe.runtime.user_code import UserCodeClassifier, is_profiler_file, iterate_frames
from fitprobe.tracefile.schema import Start

RUN_ID_BYTES = 8


def describe_job(user: UserCodeClassifier, *, is_attached: bool) -> Start:
    limit = read_memory_limit()
    filenames = [frame.f_code.co_filename for frame in iterate_frames()]
    if is_attached:  # the innermost are fitprobe's and the injected script
        filenames = list(dropwhile(is_profiler_file, filenames))[:0:-1]
    user_file = next(filter(user.is_user_file, filenames), None)
    if user_file:
        script = format_filename(user_file)
    else:
        script = getattr(sys.modules.get("__main__"), "__file__", None) or _get_program_name()
    return Start(
        escape_surrogates(os.path.basename(script)),
        os.getpid(),
        time.time(),
        limit.bytes,
        limit.source,
        limit.headroom,
        get_worker_name(),
        run_id=os.urandom(RUN_ID_BYTES).hex(),  # not from `random`, whose state belongs to the job
        is_attached=is_attached,
        project_root=escape_surrogates(os.path.dirname(script)) if user_file else "",
    )


def _get_program_name() -> str:
    """Return the program's name, never its arguments, before `__main__` has started, as under `fitprobe run`."""
    arguments = sys.orig_argv
    if sys.argv[:1] == ["-m"]:
        return arguments[len(arguments) - len(sys.argv)]
    return sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-c") else "python"
