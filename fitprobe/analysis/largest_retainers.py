"""Lists the largest retainers at the time of an out-of-memory error."""

from fitprobe.analysis.results import LedgerEntry
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.tracefile.schema import Snapshot, format_paths

MAX_RETAINERS = 5


def list_largest_retainers(snapshot: Snapshot, *, on_device: bool) -> tuple[LedgerEntry, ...]:
    """Return the largest retainers, by their bytes on devices or on the host.

    Each root is replaced by its descendant for as long as one child has nearly all of its parent's bytes.
    """
    retainers, paths = snapshot.retainers, format_paths(snapshot.retainers)
    sizes = [retainer.device_bytes if on_device else retainer.bytes - retainer.device_bytes for retainer in retainers]
    leaves = {index: index for index, retainer in enumerate(retainers) if retainer.parent < 0 and sizes[index]}
    for index, retainer in enumerate(retainers):
        parent = retainers[retainer.parent]
        if (
            retainer.parent in leaves
            and sizes[index] >= (1 - THRESHOLDS.negligible_fraction) * sizes[retainer.parent]
            and parent.count == 1
            and not parent.role
        ):
            leaves[index] = leaves.pop(retainer.parent)
    largest_indexes = sorted(leaves, key=lambda index: -sizes[index])[:MAX_RETAINERS]
    return tuple(LedgerEntry(paths[index], sizes[index]) for index in largest_indexes)
