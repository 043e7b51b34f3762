"""Checks the invariants that a record's types do not express. A checksum shows only that the bytes are unchanged."""

import msgspec

from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.schema import Snapshot

# What decoding a payload can raise. A corrupt length can request gigabytes.
DECODING_ERRORS = (ValueError, RecursionError, MemoryError, msgspec.MsgspecError)

# All are far above what the recorder writes. The time or memory of the analysis is superlinear in each.
MAX_RETAINERS = 2_000
MAX_RETAINER_DEPTH = 100
MAX_PATH_CHARACTERS = 2_000_000


def is_valid_record(record: Record) -> bool:
    return _is_valid_forest(record) if isinstance(record, Snapshot) else True


def _is_valid_forest(snapshot: Snapshot) -> bool:
    retainers = snapshot.retainers
    if len(retainers) > MAX_RETAINERS or len({retainer.id for retainer in retainers}) < len(retainers):
        return False
    depths: list[int] = []
    path_lengths: list[int] = []
    for retainer in retainers:
        parent, edge = retainer.parent, retainer.edge
        if not -1 <= parent < len(depths):
            return False
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
        edge_length = len(edge.name) + len(edge.function) + len(edge.module)
        path_lengths.append(edge_length + (path_lengths[parent] if parent >= 0 else 0))
    return max(depths, default=0) <= MAX_RETAINER_DEPTH and sum(path_lengths) <= MAX_PATH_CHARACTERS
