"""Forks a child that exits normally, then prints whether a spawned child has imported fitprobe's session."""

import multiprocessing
import os
import sys


def is_traced(_):
    return "fitprobe.session" in sys.modules


if __name__ == "__main__":
    if os.fork() == 0:
        sys.exit()
    os.wait()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(is_traced, [0]))
