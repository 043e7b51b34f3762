"""Traces a leak while another tool is active. Usage: other_tools.py SCENARIO

Each scenario returns whether the tool still works after the traced block.
"""

import cProfile
import gc
import io
import pdb
import pstats
import sys
import tracemalloc

from process_state import print_results
from tracer_triggers import leak_array, leak_native_block, leak_until_tracer_starts, run_steps

import fitprobe

BUFFER_BYTES = 1_234_567

session = fitprobe.trace(print_report=False)


def trace_leak(leak):
    with session:
        run_steps(leak, 80)


def allocate_buffer():
    return bytearray(BUFFER_BYTES)


ALLOCATION_LINE = allocate_buffer.__code__.co_firstlineno + 1


def trace_before_breakpoint(debugger):
    value = "initial"
    debugger.set_trace()
    trace_leak(leak_native_block)
    return value  # the breakpoint


def use_debugger():
    breakpoint_line = trace_before_breakpoint.__code__.co_firstlineno + 4
    commands = io.StringIO(f"break {breakpoint_line}\ncontinue\np value\nclear 1\ncontinue\n")
    debugger = pdb.Pdb(stdin=commands, stdout=(output := io.StringIO()), nosigint=True, readrc=False)
    return trace_before_breakpoint(debugger) == "initial" and "'initial'" in output.getvalue()


def use_coverage():
    import coverage

    (measurement := coverage.Coverage(data_file=None, include=[__file__])).start()
    trace_leak(leak_native_block)
    allocate_buffer()
    measurement.stop()
    return ALLOCATION_LINE in measurement.get_data().lines(__file__)


def use_tracemalloc():
    tracemalloc.start(1)
    buffer = allocate_buffer()
    trace_leak(leak_array)
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, __file__, ALLOCATION_LINE)])
    return any(trace.size >= len(buffer) for trace in snapshot.traces)


def use_memray():
    import memray

    with memray.Tracker("user.capture", file_format=memray.FileFormat.AGGREGATED_ALLOCATIONS):
        trace_leak(leak_native_block)
        buffer = allocate_buffer()
    records = memray.FileReader("user.capture").get_leaked_allocation_records()
    return any(record.size >= len(buffer) and record.stack_trace()[0][0] == "allocate_buffer" for record in records)


def use_cprofile():
    with cProfile.Profile() as profile:
        trace_leak(leak_native_block)
        allocate_buffer()
    return any(name == "allocate_buffer" for *_, name in pstats.Stats(profile).stats)


def use_gc_freeze():
    gc.freeze()
    frozen_count = gc.get_freeze_count()
    trace_leak(leak_array)
    return 0 < gc.get_freeze_count() <= frozen_count


def start_tracemalloc_in_block():
    with session:
        leak_until_tracer_starts("tracemalloc")
        assert not tracemalloc.is_tracing(), "the job sees the tracemalloc session of fitprobe"
        tracemalloc.start(3)
    return tracemalloc.is_tracing() and tracemalloc.get_traceback_limit() == 3


is_tool_working = globals()[sys.argv[1]]()
print_results(is_tool_working=is_tool_working, causes=[finding["cause"] for finding in session.report["findings"]])
