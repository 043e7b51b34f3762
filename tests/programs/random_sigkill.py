"""Kills traced jobs after random delays, and prints how many marks each completed. Usage: random_sigkill.py JOB_COUNT

The jobs are forked after the imports, so that the kills arrive during the recording itself.
"""

import os
import random
import signal
import sys
import time

import numpy as np
from process_state import print_results

import fitprobe.diagnosis
import fitprobe.recording.snapshot_controller
import fitprobe.session

leaked_arrays = []


def run_until_killed(index, write_descriptor):
    """Write one byte to `write_descriptor` on entering the block, and one after each mark."""
    with fitprobe.trace(path=f"{index}.bin", snapshot_every=50 if index % 2 else None, print_report=False):
        while True:
            os.write(write_descriptor, b".")
            leaked_arrays.append(np.ones(200_000, "uint8"))
            del leaked_arrays[1000:]
            fitprobe.mark("step")


def count_marks_before_kill(index):
    read_descriptor, write_descriptor = os.pipe()
    if not (child_pid := os.fork()):
        run_until_killed(index, write_descriptor)
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as pipe:
        pipe.read(1)
        time.sleep(0.5 * random.random() ** 2)
        os.kill(child_pid, signal.SIGKILL)
        os.waitpid(child_pid, 0)
        return len(pipe.read())


if __name__ == "__main__":
    random.seed(0)
    print_results(mark_counts=[count_marks_before_kill(index) for index in range(int(sys.argv[1]))])
