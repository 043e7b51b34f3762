"""Calls `fitprobe.mark` repeatedly, with a SIGINT at each of its trace events in turn, and catches every interrupt."""

import itertools
import signal
import sys

from process_state import list_state_changes, print_results, read_process_state

import fitprobe

caught_errors = []


def interrupt_mark(event_index):
    """Return whether the call reached the trace event with `event_index`."""
    event_counter = itertools.count()

    def on_trace_event(frame, event, argument):
        if next(event_counter) == event_index:
            signal.raise_signal(signal.SIGINT)
        return on_trace_event if "psutil" not in frame.f_code.co_filename else None

    sys.settrace(on_trace_event)
    try:
        fitprobe.mark("step")
    except KeyboardInterrupt as error:
        caught_errors.append(error)  # keeps its frames alive, as a notebook does
    sys.settrace(None)
    return next(event_counter) > event_index


initial_state, sent_count = read_process_state(), 0
with fitprobe.trace():
    fitprobe.mark("step")  # the first call runs many more lines than later ones
    while interrupt_mark(sent_count):
        sent_count += 1
    fitprobe.mark("final")
print_results(sent_count=sent_count, caught_count=len(caught_errors), changes=list_state_changes(initial_state))
