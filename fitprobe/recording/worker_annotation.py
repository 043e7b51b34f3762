"""Adds source lines to a worker's snapshot, in the traced process. Parsing copies up to 6 MB in a forked worker."""

from msgspec.structs import replace

from fitprobe.attribution.store_locator import StoreLocator
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.edges import Edge, EdgeKind
from fitprobe.tracefile.schema import Retainer, Snapshot
from fitprobe.units import MB

MIN_ANNOTATED_BYTES = 4 * MB


def annotate_snapshot(snapshot: Snapshot, user: UserCodeClassifier) -> Snapshot:
    indexes = [index for index, retainer in enumerate(snapshot.retainers) if retainer.bytes >= MIN_ANNOTATED_BYTES]
    retainers = StoreLocator(user).annotate_retainers(list(snapshot.retainers), indexes)
    return replace(snapshot, retainers=tuple(map(_make_user_instance_root, retainers)))


def _make_user_instance_root(retainer: Retainer) -> Retainer:
    """Start a path at an instance of a user-defined class, whose variable differs between start methods.

    A forked worker inherits the parent's variables; a spawned one has the instance in a local of its library.
    """
    if retainer.is_user_type and retainer.count == 1:
        return replace(retainer, parent=-1, edge=Edge(EdgeKind.WORKER_OBJECT, retainer.type))
    return retainer
