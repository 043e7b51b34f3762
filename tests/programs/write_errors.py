"""Leaks while the trace file is unwritable or deleted. Usage: write_errors.py SCENARIO"""

import io
import os
import resource
import shutil
import sys
from contextlib import ExitStack, redirect_stderr

from process_state import list_state_changes, print_results, read_process_state
from tracer_triggers import leak_array, leak_native_block, run_steps

import fitprobe

NOBODY_USER_ID = 65534
TRACE_PATH = "output/trace.bin"


def delete_during_block(delete_path, path):
    with session:
        run_steps(leak_array, 5)
        delete_path(path)
        run_steps(leak_array, 40)


def delete_trace():
    delete_during_block(os.remove, TRACE_PATH)


def delete_directory():
    delete_during_block(shutil.rmtree, "output")


def use_read_only_directory():
    os.mkdir("output", 0o555)
    with fitprobe.trace(path=os.devnull, print_report=False):
        pass  # imports fitprobe's dependencies, which the unprivileged user may have no permission to read
    user_id = os.geteuid()
    with ExitStack() as block:
        os.seteuid(user_id or NOBODY_USER_ID)  # permissions do not apply to root
        block.enter_context(session)
        os.seteuid(user_id)
        run_steps(leak_array, 40)


def fill_disk(leak=leak_array, step_count=40):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    with session:
        run_steps(leak, step_count)


def fill_disk_with_native_leak():
    fill_disk(leak_native_block, 100)


initial_state = read_process_state()
session = fitprobe.trace(path=TRACE_PATH)
with redirect_stderr(io.StringIO()) as stderr:  # only native code then writes to descriptor 2
    globals()[sys.argv[1]]()
print_results(changes=list_state_changes(initial_state), verdict=session.report["verdict"], stderr=stderr.getvalue())
