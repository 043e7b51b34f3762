"""Prints its pid and waits. With --handle, prints each SIGINT and SIGUSR1 that it receives and exits on SIGUSR1."""

import os
import signal
import sys
import time

received_signals = []


def handle_signal(signal_number, _):
    received_signals.append(signal_number)
    os.write(1, b"%d\n" % signal_number)


if "--handle" in sys.argv:
    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGUSR1, handle_signal)
print(os.getpid(), flush=True)
deadline = time.monotonic() + 200
while signal.SIGUSR1 not in received_signals and time.monotonic() < deadline:
    time.sleep(0.01)
