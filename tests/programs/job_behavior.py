"""Jobs whose output and exit status must not depend on tracing. Usage: job_behavior.py SCENARIO (traced|untraced)"""

import _thread
import contextlib
import ctypes
import os
import resource
import signal
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import fitprobe

IS_TRACED = sys.argv[2] == "traced"
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
leaked = []


def trace_block(**options):
    return fitprobe.trace(print_report=False, **options) if IS_TRACED else contextlib.nullcontext()


def leak_buffers(step_count):
    for _ in range(step_count):
        leaked.append(bytearray(b"x") * 2_000_000)
        time.sleep(0.005)
        fitprobe.mark("step")


def leak_native_block():
    ctypes.memset(libc.malloc(2**20), 1, 2**20)
    fitprobe.mark("step")


def start_memray_tracer(on_step=lambda: None):
    """Leak native memory until fitprobe starts memray."""
    for _ in range(400 if IS_TRACED else 1):
        leak_native_block()
        on_step()
        if threading.getprofile():
            return
    assert not IS_TRACED, "memray was not started"


def close_all_and_open_logs():
    os.closerange(3, 1024)
    return [os.open(f"{index}.log", os.O_RDWR | os.O_CREAT) for index in range(12)]


def print_log_files(descriptors):
    for descriptor in descriptors:
        os.write(descriptor, b"last")
    print([path.read_bytes() for path in sorted(Path().glob("*.log"))])


def replace_descriptors():
    with trace_block():
        descriptors = close_all_and_open_logs()
        leak_buffers(30)
    print_log_files(descriptors)


def replace_high_descriptors():
    with trace_block():
        [descriptor, *_] = close_all_and_open_logs()
        descriptors = [os.dup2(descriptor, number) for number in range(190, 230)]
        leak_buffers(30)
    print_log_files(descriptors)


def replace_descriptors_under_memray():
    with trace_block():
        start_memray_tracer()
        descriptors = close_all_and_open_logs()
        for _ in range(30):
            leak_native_block()
    print_log_files(descriptors)


def print_pending_sigterm():
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.2)
    print(signal.sigpending())


def block_sigterm():
    """The job imports no numpy, so every other thread is fitprobe's or was started by its imports."""
    with trace_block():
        start_memray_tracer()
        print_pending_sigterm()


def block_sigterm_after_report():
    with trace_block():
        pass
    print_pending_sigterm()


def fork_child():
    if not (child_pid := os.fork()):
        os._exit(0)
    os.waitpid(child_pid, 0)


def fork_with_warnings():
    with warnings.catch_warnings(record=True) as recorded, trace_block():
        warnings.simplefilter("always")
        for _ in range(50):
            fork_child()
        if not (child_pid := os.fork()):
            fork_child()
            os._exit(len(recorded))
        print(os.waitpid(child_pid, 0)[1], len(recorded))
        assert not IS_TRACED or "fitprobe" in [thread.name for thread in threading.enumerate()]


def interrupt_fork():
    os.register_at_fork(after_in_parent=_thread.interrupt_main)
    with trace_block():
        try:
            fork_child()
        except KeyboardInterrupt:
            print("interrupted")
    print(signal.getsignal(signal.SIGINT).__name__)


def interrupt_fork_before_python_hook():
    def discard_interrupt():
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(0)

    with trace_block():
        if IS_TRACED:
            os.register_at_fork(after_in_parent=_thread.interrupt_main)
            os.register_at_fork(after_in_parent=discard_interrupt)
        else:
            os.register_at_fork(after_in_parent=_thread.interrupt_main)
        try:
            fork_child()
        except KeyboardInterrupt:
            print("interrupted")


def signal_fork_during_snapshot():
    from fitprobe.heap.retainers import RetainerTreeBuilder

    def signal_in_snapshot(builder, build_groups=RetainerTreeBuilder.build_groups):
        has_started.set()
        time.sleep(0.3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        time.sleep(0.1)
        return build_groups(builder)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    has_started = threading.Event()
    patch = mock.patch.object(RetainerTreeBuilder, "build_groups", signal_in_snapshot)
    with trace_block(snapshot_every=1):
        if IS_TRACED:
            patch.start()
            threading.Thread(target=fitprobe.mark).start()
            assert has_started.wait(60), "no snapshot started"
            patch.stop()
        else:
            signal.raise_signal(signal.SIGTERM)
        fork_child()


def limit_address_space(free_bytes):
    limit_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + free_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))


def leak_under_address_limit():
    import numpy  # noqa: F401

    limit_address_space(200_000_000)
    with trace_block():
        leak_buffers(70)


def leak_under_address_limit_without_numpy():
    limit_address_space(160_000_000)
    with trace_block():
        leak_buffers(50)


def start_user_memray():
    from memray import Tracker

    with trace_block():
        start_memray_tracer()
        with Tracker("user.capture"):
            leak_native_block()
    print(type(vars(Tracker)["__enter__"]).__name__)


def call_resize_in_library_under_tracers():
    import numpy as np

    namespace = {"np": np}
    source = "array = np.zeros(3)\n array.resize(9)\n np.ndarray.resize(array, 12)\n return array"
    exec(compile(f"def call_resize():\n {source}", "site-packages/library.py", "exec"), namespace)
    with trace_block():
        start_memray_tracer(namespace["call_resize"])
    print(type(vars(np.ndarray)["resize"]).__name__)


def call_resize_after_dropping_container():
    import numpy as np

    from fitprobe.heap.retainers import RetainerTreeBuilder

    def call_resize():
        has_started.wait()
        array = leaked[0][0]
        leaked.clear()
        array.resize(200_000)
        print(array.size)

    def pause_snapshot(builder, build_groups=RetainerTreeBuilder.build_groups):
        has_started.set()
        time.sleep(0.2)
        return build_groups(builder)

    has_started = threading.Event()
    leaked.append([np.zeros(100_000)])
    (thread := threading.Thread(target=call_resize, daemon=True)).start()
    with mock.patch.object(RetainerTreeBuilder, "build_groups", pause_snapshot), trace_block(snapshot_every=1):
        assert has_started.is_set() == IS_TRACED
        has_started.set()
        thread.join()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    globals()[sys.argv[1]]()
