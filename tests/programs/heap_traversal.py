"""Helper module: runs both kinds of heap traversal in a block with `snapshot_every=1`."""

import fitprobe

target = {}


def traverse_heap():
    fitprobe.mark()  # the objects reachable from user globals and frames
    fitprobe.why(target)  # the full heap
