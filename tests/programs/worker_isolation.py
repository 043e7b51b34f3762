"""Asserts that monitoring does not affect a worker. Usage: worker_isolation.py SCENARIO START_METHOD"""

import contextlib
import gc
import mmap
import multiprocessing
import os
import socket
import sys
import threading
import time

SCENARIO, START_METHOD = sys.argv[1:]


def has_monitor_thread():
    return any(thread.name == "fitprobe" for thread in threading.enumerate())


def wait_for_monitor_exit():
    deadline = time.monotonic() + 30
    while has_monitor_thread() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not has_monitor_thread()


def describe_process(connection):
    connection.send((dict(os.environ), sys.argv, sys.path, sorted(vars(multiprocessing.current_process()))))


def run_past_block_end(connection):
    connection.send(has_monitor_thread())
    connection.recv()
    wait_for_monitor_exit()


def replace_descriptors():
    """Replace every high descriptor with a socket, which must stay open and receive nothing."""
    descriptors = [descriptor for descriptor in map(int, os.listdir("/proc/self/fd")) if descriptor >= 200]
    assert descriptors
    reader, writer = socket.socketpair()
    for descriptor in descriptors:
        os.dup2(writer.fileno(), descriptor)
    wait_for_monitor_exit()
    gc.collect()
    for descriptor in descriptors:
        os.write(descriptor, b"x")
    assert reader.recv(10_000) == b"x" * len(descriptors)


def read_mapped_file():
    with open("dataset.bin", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as dataset:
        for offset in range(0, len(dataset), 10_000_000):
            sum(dataset[offset : offset + 10_000_000 : mmap.PAGESIZE])
            time.sleep(0.1)
        time.sleep(1)


def check_unmonitored():
    assert not has_monitor_thread()


def start_worker(target, *arguments):
    worker = multiprocessing.get_context(START_METHOD).Process(target=target, args=arguments)
    worker.start()
    return worker


def join_worker(worker):
    worker.join()
    assert worker.exitcode == 0


def main():
    import fitprobe

    connection, worker_connection = multiprocessing.Pipe()
    session = fitprobe.trace(print_report=False)
    if SCENARIO == "environment":
        descriptions = []
        for block in (contextlib.nullcontext(), session):
            with block:
                worker = start_worker(describe_process, worker_connection)
                descriptions.append(connection.recv())
                join_worker(worker)
        assert descriptions[0] == descriptions[1]
    elif SCENARIO == "outlives-block":
        with session:
            worker = start_worker(run_past_block_end, worker_connection)
            assert connection.recv()
        connection.send(None)
        join_worker(worker)
    elif SCENARIO == "reused-descriptors":
        with session:
            join_worker(start_worker(replace_descriptors))
    elif SCENARIO == "broken-install":
        with session:
            with open("psutil.py", "w") as file:
                file.write("raise ImportError")
            sys.path.insert(0, os.getcwd())
            join_worker(start_worker(check_unmonitored))
    elif SCENARIO == "mapped-file":
        with open("dataset.bin", "wb") as file:
            file.writelines(b"x" * 10_000_000 for _ in range(15))
        with session:
            worker = start_worker(read_mapped_file)
            time.sleep(2)
        join_worker(worker)


if __name__ == "__main__":
    main()
