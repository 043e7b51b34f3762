"""Leaves the block, or forks, while the tracer TOOL is active. Usage: active_tracer.py TOOL (exit|fork)"""

import os
import signal
import sys

from process_state import list_state_changes, print_results, read_process_state
from tracer_triggers import leak_until_tracer_starts

import fitprobe

# A child has the thread of its worker monitor, and sees the files of its parent.
EXPECTED_CHILD_CHANGES = {"threads", "open files", "temporary files"}


def check_state_in_child():
    """Return the exit status of a child that checks its process state and starts its own memray tracker."""
    if not (child_pid := os.fork()):
        signal.alarm(60)
        import memray

        changes = set(list_state_changes(initial_state)) - EXPECTED_CHILD_CHANGES
        print("changed in the child:", changes, file=sys.stderr, flush=True)
        with memray.Tracker("child.capture"):
            pass
        os._exit(len(changes))
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


if __name__ == "__main__":
    tool, action = sys.argv[1:]
    initial_state = read_process_state()
    with fitprobe.trace(print_report=False) as session:
        leak_until_tracer_starts(tool)
        child_status = check_state_in_child() if action == "fork" else None
    print_results(
        child_status=child_status, changes=list_state_changes(initial_state), is_complete=session.report["complete"]
    )
