"""Raises from a SIGALRM handler during a snapshot. Usage: alarm_during_snapshot.py (function|one_shot|instance)"""

import os
import signal
import sys
import time
from unittest import mock

import numpy as np
from process_state import print_results

import fitprobe
from fitprobe.heap.retainers import RetainerTreeBuilder


class AlarmError(Exception):
    pass


def raise_alarm_error(number, frame):
    del number, frame
    raise AlarmError


def uninstall_and_raise(*arguments):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    raise AlarmError


class AlarmHandler:
    def __call__(self, number, frame):
        raise AlarmError


def build_groups_after_alarm(builder, build_groups=RetainerTreeBuilder.build_groups):
    os.kill(os.getpid(), signal.SIGALRM)
    time.sleep(0.1)
    return build_groups(builder)


handlers = {"function": raise_alarm_error, "one_shot": uninstall_and_raise, "instance": AlarmHandler()}
container = [np.zeros(3)]
with fitprobe.trace(snapshot_every=1):
    signal.signal(signal.SIGALRM, handlers[sys.argv[1]])
    reference_count = sys.getrefcount(container)
    try:
        with mock.patch.object(RetainerTreeBuilder, "build_groups", build_groups_after_alarm):
            fitprobe.mark()
    except AlarmError:
        print_results(added_reference_count=sys.getrefcount(container) - reference_count)
