"""The tasks of `worker_job.py`, in a separate module so that loky pickles them by reference."""

import time

ITEM_BYTES = 4_000_000
TASK_COUNT = 60
cache = []


def load_item(index):
    cache.append(b"x" * ITEM_BYTES)  # the line to change
    time.sleep(0.07)
    return index


def load_small_objects(index):
    cache.extend([index + number + 0.5] for number in range(ITEM_BYTES // 104))
    time.sleep(0.07)
    return index


def load_items(task=load_item):
    for index in range(TASK_COUNT // 2):
        task(index)


def import_modules(directory):
    """Import modules of 5 MB each, as a framework does."""
    import sys

    sys.path.append(directory)
    for index in range(30):
        __import__(f"large_module_{index}")
    time.sleep(1)
