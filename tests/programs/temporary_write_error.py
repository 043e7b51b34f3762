"""Leaks after some steps in which writes fail, and is then killed. Usage: temporary_write_error.py SCENARIO"""

import os
import resource
import signal
import sys

import fitprobe

ORIGINAL_LIMITS = resource.getrlimit(resource.RLIMIT_FSIZE)


def limit_file_size(size_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, ORIGINAL_LIMITS[1]))


leaked = []
if sys.argv[1] == "fail_to_create":
    limit_file_size(0)
with fitprobe.trace(print_report=False):
    for step_index in range(30):
        if step_index == 2 and sys.argv[1] == "fail_mid_record":
            limit_file_size(os.path.getsize("trace.bin") + 11)
        elif step_index == 5:
            limit_file_size(ORIGINAL_LIMITS[0])
        elif step_index > 5:
            leaked.append(b"x" * 3_000_000)
        fitprobe.mark("step")
    os.kill(os.getpid(), signal.SIGKILL)
