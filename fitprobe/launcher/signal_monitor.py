"""A program in the job's process group that reports to the supervisor whether it recently received a signal.

Ctrl-C and job schedulers signal the whole group. The job then already has the signal, and a forwarded duplicate
would interrupt its cleanup. The arguments are the job's process id and the signal numbers to monitor. Each byte on
standard input is a signal number, and the reply is `y` or `n`.
"""

import os
import signal
import sys
import time
from contextlib import suppress

DELIVERY_DELAY_SECONDS = 0.05  # a scheduler signals processes one after another
MAX_SIGNAL_AGE_SECONDS = 2


def main(job_pid: int, *signal_numbers: int) -> None:
    received_at: dict[int, float] = {}
    for signal_number in signal_numbers:
        signal.signal(signal_number, lambda signal_number, _: received_at.update({signal_number: time.monotonic()}))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signal_numbers)
    with suppress(BrokenPipeError):
        while query := os.read(0, 1):
            time.sleep(DELIVERY_DELAY_SECONDS)
            is_recent = time.monotonic() - received_at.get(query[0], float("-inf")) < MAX_SIGNAL_AGE_SECONDS
            os.write(1, b"y" if is_recent else b"n")
    # End of input: the supervisor was killed, and under plain `python` that signal would have killed the job.
    with suppress(ProcessLookupError):
        os.kill(job_pid, signal.SIGKILL)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
