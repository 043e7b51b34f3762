"""Synthetic traces whose memory follows given curves, for testing the rules without running a job."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from support.synthetic import build_step_counts

from fitprobe.diagnosis import diagnose_trace
from fitprobe.tracefile.edges import ANY_ITEM, Edge, EdgeKind
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import (
    Coverage,
    End,
    MemoryCounter,
    MemoryKind,
    Retainer,
    RootKind,
    Sample,
    Snapshot,
    Start,
)
from fitprobe.tracefile.steps import END_BOUNDARY, START_BOUNDARY, Step, build_step_boundary
from fitprobe.units import GB, MB

SECONDS_PER_EPOCH = 60.0
WARM_UP_BYTES = 40 * MB
NORMAL_END = End()


@dataclass
class Container:
    """A list with `count_entries(epoch)` entries of `entry_bytes` each."""

    name: str
    entry_bytes: int
    count_entries: Callable[[int], int] = lambda epoch: epoch
    kind: MemoryKind = MemoryKind.ARRAY
    origin: RootKind = RootKind.USER
    fields: dict = field(default_factory=dict)

    def build_retainers(self, epoch, root_index, retainer_id):
        count = self.count_entries(epoch)
        fields = {"bytes": count * self.entry_bytes, "kinds": {self.kind: count * self.entry_bytes}, **self.fields}
        if count:
            yield Retainer(retainer_id, -1, Edge(EdgeKind.GLOBAL, self.name), self.origin, "list", 1, **fields)
            yield Retainer(retainer_id + 1, root_index, ANY_ITEM, self.origin, "ndarray", count, **fields)


def get_zero_bytes(epoch):
    return 0


def diagnose_synthetic_job(
    *containers,
    epochs=20,
    snapshots=None,
    native=get_zero_bytes,
    freed=get_zero_bytes,
    children=get_zero_bytes,
    noise=0,
    seed=0,
    headroom=7 * GB,
    limit_source="cgroup",
    records=(),
    is_full_heap=True,
    end=NORMAL_END,
):
    """Return the report of a synthetic job.

    `native`, `freed` and `children` map an epoch to bytes. `snapshots` lists the epochs with a snapshot; by default
    every epoch has one.
    """
    random, samples, records = Random(seed), [], [Coverage((), (MemoryCounter.MALLOC,)), *records]
    for index, epoch in enumerate([*range(epochs + 1), epochs]):
        boundary = (
            START_BOUNDARY if index == 0 else END_BOUNDARY if index > epochs else build_step_boundary(Step.EPOCH, epoch)
        )
        retained_bytes = sum(container.count_entries(epoch) * container.entry_bytes for container in containers)
        used_bytes = (
            300 * MB + retained_bytes + native(epoch) + (WARM_UP_BYTES + random.randint(0, noise) if epoch else 0)
        )
        steps = build_step_counts({Step.EPOCH: epoch, Step.BATCH: 10 * epoch})
        counters = {"malloc_free": freed(epoch), "children": children(epoch), "child_count": 2 * bool(children(epoch))}
        time, resident = SECONDS_PER_EPOCH * epoch + (index > epochs), used_bytes + freed(epoch) + 200 * MB
        samples.append(
            Sample(index, time, boundary, steps, resident, malloc_used=used_bytes, warming=index == 1, **counters)
        )
        if snapshots is None or epoch in snapshots:
            retainers = []
            for number, container in enumerate(containers):
                retainers += container.build_retainers(epoch, len(retainers), 2 * number)
            records.append(Snapshot(index, 0.0, 1000, (), tuple(retainers), is_full_heap=is_full_heap))
    start = Start("train.py", 1, 0.0, 8 * GB, limit_source, headroom)
    return diagnose_trace(Trace(start, samples, [*records, end] if end else records))
