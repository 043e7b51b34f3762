"""Forks inside a traced block. Usage: fork_in_block.py SCENARIO"""

import logging  # its fork hook takes the lock that `getLogger` needs
import os
import signal
import sys
import threading
import time
from unittest import mock

from process_state import print_results
from tracer_triggers import leak_until_tracer_starts

import fitprobe


class SlowFinder:
    """Delays an import that the first snapshot makes."""

    def __init__(self):
        self.is_importing = threading.Event()

    def find_spec(self, name, path, target=None):
        if name == "fitprobe.heap.snapshots" and not self.is_importing.is_set():
            self.is_importing.set()
            time.sleep(0.3)
            logging.getLogger("library")


def import_in_child(finder):
    finder.is_importing.wait()
    if not (child_pid := os.fork()):
        signal.alarm(60)
        from fitprobe.recording import snapshot_controller

        os._exit(0 if hasattr(snapshot_controller, "SnapshotController") else 1)
    print_results(child_status=os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))


def fork_during_import():
    sys.meta_path.insert(0, finder := SlowFinder())
    (thread := threading.Thread(target=import_in_child, args=[finder], daemon=True)).start()
    # On a loaded machine the snapshot can outlast the default timeout.
    with mock.patch("fitprobe.recording.active_recorder.LOCK_TIMEOUT_SECONDS", 120), fitprobe.trace():
        leak_until_tracer_starts("tracemalloc")
        thread.join()


def exit_block_in_child():
    with fitprobe.trace():
        if not (child_pid := os.fork()):
            fitprobe.mark("child")
            sys.exit()
        os.waitpid(child_pid, 0)
        fitprobe.mark("parent")


def check_handler_after_fork():
    """A later hook postpones the restoration of the handler. Nothing here releases the GIL, which would trigger it."""
    os.register_at_fork(after_in_parent=lambda: [None for _ in range(3)])
    with fitprobe.trace():
        if not (child_pid := os.fork()):
            os._exit(0)
        is_restored = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        os.waitpid(child_pid, 0)
    print_results(is_restored=is_restored)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
