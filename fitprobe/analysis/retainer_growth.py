"""Tracks each retainer across the snapshots, and selects disjoint retainers that account for the growth."""

from collections import Counter, defaultdict
from functools import cached_property

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from fitprobe.analysis.growth import Growth, has_shrunk, measure_largest_drop, measure_snapshot_growth
from fitprobe.analysis.phases import Phase
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import Floats, Timeline
from fitprobe.tracefile.edges import ANY_ITEM, Edge, EdgeKind, format_path
from fitprobe.tracefile.fields import LibraryFile, Location
from fitprobe.tracefile.schema import Content, MemoryKind, ObjectRole, Retainer, RootKind, Snapshot, get_retainer_path
from fitprobe.trend import OUTLIER_FACTOR, PART_COUNT, REPEAT_FACTOR, Indexes, TrendStatus

_NAMED_KINDS = (EdgeKind.ATTRIBUTE, EdgeKind.GLOBAL, EdgeKind.LOCAL)


class RetainerGrowth(Struct, frozen=True, dict=True):
    """A retainer that has grown."""

    retainer_path: tuple[Retainer, ...]  # from the root to this retainer, in the snapshot where it was largest
    baseline: Retainer | None  # the same retainer at the first measurement of its growth
    trend: Growth
    stored_at: Location | None
    also_held_by: tuple[str, ...]
    dominant_subpath: str = ""  # the path from this retainer to the descendant with most of its bytes
    bytes_by_snapshot: dict[int, int] = field(default_factory=dict)  # for the indexes of those that contain it
    ancestor_ids: tuple[int, ...] = ()  # nearest first, on `retainer_path` and then on its paths in other snapshots
    increase_count: int = 0  # between snapshots
    irregularity: float = 0.0  # its distance from even growth, as a fraction of its largest size
    is_confirmed: bool = False  # its snapshots alone prove that it is not emptied regularly
    has_constant_count: bool = False  # in the several snapshots that contain it
    later_bytes: int = 0  # its growth after the snapshot of `retainer_path`

    @property
    def retainer(self) -> Retainer:
        return self.retainer_path[-1]

    @property
    def final_retainer(self) -> Retainer:
        """The retainer at the end of its growth, the moment that a finding's size describes."""
        retainer, factor = self.retainer, 1 + self.later_bytes / max(self.retainer.bytes, 1)
        # A single object has grown in size, not in number.
        contents = tuple(
            Content(
                content.label,
                round(content.count * (factor if content.count > 1 else 1)),
                round(content.bytes * factor),
            )
            for content in retainer.contents
        )
        return replace(
            retainer,
            count=round(retainer.count * factor) if self.new_item_count >= 1 and retainer.count > 1 else retainer.count,
            bytes=round(retainer.bytes * factor),
            kinds={kind: round(size * factor) for kind, size in retainer.kinds.items()},
            roles={
                role: round(count * factor) if self.count_new_objects(role) else count
                for role, count in retainer.roles.items()
            },
            contents=contents,
        )

    @property
    def origin(self) -> RootKind:
        return self.retainer_path[0].origin

    @property
    def new_item_count(self) -> int:
        return self.retainer.count - (self.baseline.count if self.baseline else 0)

    @cached_property
    def visible_path(self) -> tuple[str, tuple[Edge, ...]]:
        """The type of an owner, if any, and the edges from it.

        A user object that only a library references, such as a callback, is named by its class.
        """
        edges = tuple(retainer.edge for retainer in self.retainer_path)
        owner_indexes = [index for index, retainer in enumerate(self.retainer_path[:-1]) if retainer.is_user_type]
        if self.origin in (RootKind.USER, RootKind.GARBAGE) or not owner_indexes:
            return "", edges
        return self.retainer_path[owner_indexes[-1]].type, edges[owner_indexes[-1] + 1 :]

    @property
    def path(self) -> str:
        owner_type, edges = self.visible_path
        return owner_type + format_path(edges)

    @property
    def library(self) -> LibraryFile | None:
        """The library that stores into the last variable or attribute on the path, or that holds its root."""
        root = self.retainer_path[0]
        owners = (
            retainer for retainer in self.retainer_path if retainer.edge.kind in _NAMED_KINDS or retainer.defined_in
        )
        *_, named = root, *owners
        if named.defined_in or any(retainer.is_user_type for retainer in self.retainer_path[:-1]):
            return named.defined_in
        return None if root.edge.kind in _NAMED_KINDS else root.defined_in

    def get_kind_fraction(self, *kinds: MemoryKind) -> float:
        """Return the fraction of the growth that consists of `kinds`."""
        increases = Counter(self.retainer.kinds)
        increases.subtract(self.baseline.kinds if self.baseline else {})
        return max(0, sum(increases[kind] for kind in kinds)) / max(1, sum((+increases).values()))

    def count_new_objects(self, role: ObjectRole) -> int:
        return self.retainer.roles.get(role, 0) - (self.baseline.roles.get(role, 0) if self.baseline else 0)

    @property
    def device_fraction(self) -> float:
        growth_bytes = self.retainer.device_bytes - (self.baseline.device_bytes if self.baseline else 0)
        return min(1.0, max(0, growth_bytes) / max(1, self.trend.measured_bytes))

    @property
    def is_single_model_weights(self) -> bool:
        """Whether the growth is one model's weights, as in a sweep whose model is larger in some rounds."""
        if (
            self.get_kind_fraction(MemoryKind.VARIABLE) <= THRESHOLDS.majority_fraction
            or self.count_new_objects(ObjectRole.OPTIMIZER) >= 2
        ):
            return False
        roles = self.retainer.roles
        has_one_model = roles.get(ObjectRole.MODEL, 0) in (1, 2) or roles.get(ObjectRole.OPTIMIZER) == 1
        is_in_one_model = any(retainer.role and retainer.count == 1 for retainer in self.retainer_path[:-1])
        # A model whose weights become more numerous at every step is no sweep.
        return (self.retainer.count == 1 and has_one_model) or (is_in_one_model and self.new_item_count < PART_COUNT)

    @property
    def bound_bytes(self) -> int:
        """The size of its container when that is full, or 0 if the container has no bound."""
        capacity = self.retainer_path[-2].capacity if len(self.retainer_path) > 1 else 0
        return capacity * self.retainer.bytes // max(self.retainer.count, 1)

    @property
    def is_nearly_full(self) -> bool:
        return 0 < self.bound_bytes <= REPEAT_FACTOR * self.retainer.bytes

    @property
    def is_under_model(self) -> bool:
        return any(retainer.role is ObjectRole.MODEL for retainer in self.retainer_path[:-1])


def find_retainer_growths(
    timeline: Timeline, phases: list[Phase], snapshots: list[Snapshot], totals: list[Growth], *, is_sweep: bool
) -> tuple[list[RetainerGrowth], list[RetainerGrowth]]:
    """Return the disjoint retainers that have grown, and apart those that are one model of a sweep.

    `totals` are the growths that the samples measured in the memory of the traced process.
    """
    occurrences: dict[int, dict[int, int]] = defaultdict(dict)  # retainer id -> snapshot index -> retainer index
    for snapshot_index, snapshot in enumerate(snapshots):
        for index, retainer in enumerate(snapshot.retainers):
            occurrences[retainer.id][snapshot_index] = index
    tracked = (_track_retainer(timeline, phases, snapshots, indexes) for indexes in occurrences.values())
    growths = [growth for growth in tracked if growth]
    models = [growth for growth in growths if is_sweep and growth.is_single_model_weights]
    others = _select_disjoint_growths([growth for growth in growths if not any(growth is model for model in models)])
    others = _include_measured_growth(timeline, _exclude_unmeasured_growths(others, totals), totals)
    return others, _select_disjoint_growths(models)


def _include_measured_growth(
    timeline: Timeline, growths: list[RetainerGrowth], totals: list[Growth]
) -> list[RetainerGrowth]:
    """Mark the largest retainer as growing if its snapshots leave that open, and the samples grow by its size.

    A loader's thread runs ahead of the steps, so what it retains levels off just before the last of them.
    """
    if not growths or (largest := growths[0]).trend.status is not TrendStatus.UNDETERMINED or not largest.is_confirmed:
        return growths
    remaining_bytes = sum(total.growth_bytes for total in totals if total.status is TrendStatus.GROWING)
    remaining_bytes -= sum(growth.trend.growth_bytes for growth in growths if growth.trend.is_sustained)
    if not 1 / REPEAT_FACTOR <= remaining_bytes / largest.trend.growth_bytes <= REPEAT_FACTOR:
        return growths
    return [replace(largest, trend=largest.trend.mark_growing(timeline)), *growths[1:]]


def _exclude_unmeasured_growths(growths: list[RetainerGrowth], totals: list[Growth]) -> list[RetainerGrowth]:
    """Mark as bounded each retainer whose growth the samples contradict. The most regular ones are believed first.

    Snapshots are few and are taken near new peaks, so they can show a container that is emptied regularly ever fuller.
    """
    results, remaining_bytes = [], sum(total.upper_bound_bytes for total in totals)
    amplitude_bytes = max(total.amplitude_bytes for total in totals)
    is_total_level = all(total.status in (TrendStatus.FLAT, TrendStatus.BOUNDED) for total in totals)
    for growth in sorted(growths, key=lambda growth: (growth.increase_count < 2, growth.irregularity)):
        trend = growth.trend
        is_within_amplitude = is_total_level and trend.measured_bytes <= REPEAT_FACTOR * amplitude_bytes
        if is_within_amplitude and has_shrunk(np.array(list(growth.bytes_by_snapshot.values()))):
            growth = replace(growth, trend=trend.mark_bounded())  # it is one tooth of the samples' sawtooth
        elif trend.status is TrendStatus.GROWING:
            may_be_periodic = trend.growth_bytes <= REPEAT_FACTOR * amplitude_bytes or growth.increase_count < 2
            # The sizes of graphs and buffers are estimates, and a device may have no counter.
            estimated_fraction = growth.get_kind_fraction(MemoryKind.GRAPH, MemoryKind.BUFFER) + growth.device_fraction
            claimed_bytes = min(trend.upper_bound_bytes, trend.measured_bytes) * max(0, 1 - estimated_fraction)
            available_bytes = remaining_bytes if may_be_periodic else sum(total.upper_bound_bytes for total in totals)
            if claimed_bytes > OUTLIER_FACTOR * max(0, available_bytes) and not growth.is_confirmed:
                growth = replace(growth, trend=trend.mark_bounded())
            else:
                remaining_bytes -= round(claimed_bytes)
        results.append(growth)
    return sorted(results, key=lambda growth: -growth.trend.growth_bytes)


def _track_retainer(
    timeline: Timeline, phases: list[Phase], snapshots: list[Snapshot], retainer_indexes: dict[int, int]
) -> RetainerGrowth | None:
    states = {
        snapshot_index: snapshots[snapshot_index].retainers[index] for snapshot_index, index in retainer_indexes.items()
    }
    sizes = {
        snapshot_index: _add_container_overhead(snapshots[snapshot_index].retainers, state)
        for snapshot_index, state in states.items()
    }
    was_in_scope = (
        snapshots[min(retainer_indexes) - 1].is_full_heap or states[min(retainer_indexes)].origin.is_user_reachable
    )
    if min(retainer_indexes) and was_in_scope:  # previously it was absent, or too small to be recorded
        sizes = {min(retainer_indexes) - 1: 0} | sizes
    if max(sizes.values()) - sizes[min(sizes)] < THRESHOLDS.min_tracked_bytes:
        return None
    sample_indexes = [snapshots[snapshot_index].sample for snapshot_index in sizes]
    is_user_reachable = states[max(retainer_indexes)].origin.is_user_reachable
    released_index = next(
        (later.sample for later in snapshots[max(retainer_indexes) + 1 :] if later.is_full_heap or is_user_reachable),
        None,
    )
    measured = np.array(list(sizes.values()), float)
    reference = _select_reference(timeline, sample_indexes, measured)
    trend = measure_snapshot_growth(
        timeline, phases, sample_indexes, measured, reference=reference, released_index=released_index
    )
    if trend is None:
        return None
    peak_index = next(
        snapshot_index for snapshot_index in retainer_indexes if snapshots[snapshot_index].sample == trend.peak_index
    )
    baseline = next(
        (state for snapshot_index, state in states.items() if snapshots[snapshot_index].sample == trend.first_index),
        None,
    )
    newest_first = list(states.values())[::-1]
    growth = RetainerGrowth(
        get_retainer_path(snapshots[peak_index].retainers, retainer_indexes[peak_index]),
        baseline,
        trend,
        next((state.stored_at for state in newest_first if state.stored_at), None),
        next((state.also_held_by for state in newest_first if state.also_held_by), ()),
        _find_dominant_subpath(snapshots[peak_index].retainers, retainer_indexes[peak_index]),
        {snapshot_index: state.bytes for snapshot_index, state in states.items()},
        tuple(
            dict.fromkeys(
                ancestor.id
                for snapshot_index in (peak_index, *retainer_indexes)
                for ancestor in get_retainer_path(
                    snapshots[snapshot_index].retainers, retainer_indexes[snapshot_index]
                )[-2::-1]
            )
        ),
        _count_increases(measured),
        _measure_irregularity(timeline.get_progress(trend.unit)[sample_indexes], measured),
        _is_confirmed(timeline, phases, trend.unit, np.array(sample_indexes)[measured > 0], measured[measured > 0]),
        len(states) >= PART_COUNT and len({state.count for state in states.values()}) == 1,
        max(0, round(trend.history[-1][1] - np.interp(timeline.time[trend.peak_index], *np.transpose(trend.history)))),
    )
    # A single increase is a trend only if the container's length shows that it came from several steps.
    if growth.increase_count < 2 and not (growth.new_item_count >= 1 and growth.retainer.count >= PART_COUNT):
        return None
    is_bounded = growth.is_nearly_full or _is_refilling(_insert_empty_sizes(timeline, snapshots, sizes))
    return replace(growth, trend=trend.mark_bounded()) if is_bounded else growth


def _insert_empty_sizes(timeline: Timeline, snapshots: list[Snapshot], sizes: dict[int, int]) -> Floats:
    """Return `sizes`, with 0 for each snapshot between them that lacks the retainer after a release of its size.

    Without a release, its bytes may only have had another path.
    """
    results: list[int] = []
    previous_index = min(sizes)
    for index in range(min(sizes), max(sizes) + 1):
        live = timeline.live[snapshots[previous_index].sample : snapshots[index].sample + 1]
        if index in sizes:
            previous_index = index
            results.append(sizes[index])
        elif OUTLIER_FACTOR * measure_largest_drop(live) >= sizes[previous_index]:
            results.append(0)
    return np.array(results, float)


def _is_confirmed(timeline: Timeline, phases: list[Phase], unit: str, sample_indexes: Indexes, sizes: Floats) -> bool:
    """Return whether it grew evenly until late in its phase, and no later release is of a new kind."""
    progress = timeline.get_progress(unit)
    last_step_index = max(int(phase.ends[-1]) for phase in phases if phase.unit == unit)
    first, last = sample_indexes[[0, -1]]
    if len(sizes) < PART_COUNT or np.diff(sizes).min() < 0 or _count_increases(sizes) < PART_COUNT - 1:
        return False
    earlier_drop = measure_largest_drop(timeline.live[first : last + 1])
    later_drop = measure_largest_drop(timeline.live[last : max(last, last_step_index) + 1])
    return bool(
        _measure_irregularity(progress[sample_indexes], sizes) <= THRESHOLDS.significant_fraction
        and (progress[last_step_index] - progress[last]) * OUTLIER_FACTOR <= progress[last] - progress[first]
        and later_drop <= max(REPEAT_FACTOR * earlier_drop, sizes[-1] / OUTLIER_FACTOR)
    )


def _is_refilling(sizes: Floats) -> bool:
    """Return whether it was once mostly emptied, and has not clearly passed the size that it had then."""
    peaks = np.maximum.accumulate(sizes)
    return bool(sizes.max() <= REPEAT_FACTOR * peaks[sizes * OUTLIER_FACTOR < peaks].max(initial=0))


def _select_reference(timeline: Timeline, sample_indexes: list[int], sizes: Floats) -> Floats:
    """Return the series that includes a retainer: what the allocators have in use, unless it bypasses them."""
    ends = [sample_indexes[0], sample_indexes[int(sizes.argmax())]]
    rise = sizes.max() - sizes[0]
    live_error, mapped_error = (abs(np.diff(series[ends])[0] - rise) for series in (timeline.live, timeline.mapped))
    is_mapped = mapped_error < min(live_error, THRESHOLDS.significant_fraction * rise)
    return timeline.mapped if is_mapped else timeline.live


def _count_increases(sizes: Floats) -> int:
    """Return how often the size passed its previous maximum by a notable part of its growth."""
    increments = np.diff(np.maximum.accumulate(sizes))
    return int(
        np.count_nonzero(increments > increments.sum() * min(THRESHOLDS.negligible_fraction, 1 / len(increments)))
    )


def _measure_irregularity(steps: Floats, sizes: Floats) -> float:
    even_sizes = np.interp(steps, steps[[0, -1]], [sizes[0], sizes.max()])
    return float(np.abs(sizes - even_sizes).max() / sizes.max())


def _add_container_overhead(retainers: tuple[Retainer, ...], items: Retainer) -> int:
    """Return the bytes of `items` plus their container's overhead, which is a fifth of a list of floats."""
    if items.edge != ANY_ITEM or items.parent < 0:
        return items.bytes
    return items.bytes + min(retainers[items.parent].bytes - items.bytes, THRESHOLDS.entry_overhead_bytes * items.count)


def _is_same_container(growth: RetainerGrowth, other: RetainerGrowth) -> bool:
    """Return whether both are the same bytes under two paths, such as a local's while its function runs."""
    sizes, other_sizes = growth.bytes_by_snapshot, other.bytes_by_snapshot
    is_interleaved = min(sizes) < max(other_sizes) and min(other_sizes) < max(sizes)
    is_similar = growth.trend.growth_bytes >= THRESHOLDS.majority_fraction * other.trend.growth_bytes
    if sizes.keys().isdisjoint(other_sizes):
        return is_interleaved and is_similar and growth.retainer.type == other.retainer.type
    # The other has lost what it had gained in each snapshot in which this one has the bytes.
    return (
        is_interleaved
        and is_similar
        and all(
            other_sizes.get(index, 0) * OUTLIER_FACTOR
            < max((size for earlier, size in other_sizes.items() if earlier < index), default=0)
            for index in sizes
        )
    )


def _find_dominant_subpath(retainers: tuple[Retainer, ...], index: int) -> str:
    path, size_bytes = "", retainers[index].bytes
    for child_index, retainer in enumerate(retainers[index + 1 :], index + 1):
        if retainer.parent == index and retainer.bytes >= THRESHOLDS.majority_fraction * size_bytes:
            path, index = path + str(retainer.edge), child_index
    return path


def _select_disjoint_growths(growths: list[RetainerGrowth]) -> list[RetainerGrowth]:
    """Select on each path the container that gains items, or else the deepest retainer with most of the growth."""
    children: dict[int, list[RetainerGrowth]] = defaultdict(list)
    growth_by_id = {growth.retainer.id: growth for growth in growths}
    peak_ids = {growth.retainer.id: {retainer.id for retainer in growth.retainer_path} for growth in growths}
    for growth in growths:
        # Two objects that refer to each other can each be the ancestor in some snapshot.
        ancestor_ids = (
            ancestor_id
            for ancestor_id in growth.ancestor_ids
            if ancestor_id in growth_by_id
            and (
                ancestor_id in peak_ids[growth.retainer.id]
                or growth.retainer.id not in growth_by_id[ancestor_id].ancestor_ids
            )
        )
        ancestor_id = next(ancestor_ids, -1)
        children[ancestor_id].append(growth)

    def select_growths(growth: RetainerGrowth) -> list[RetainerGrowth]:
        if growth.new_item_count >= 1 and growth.retainer.count >= 2 and not growth.has_constant_count:
            return [growth]
        descendants = [selected for child in children.pop(growth.retainer.id, []) for selected in select_growths(child)]
        large = [
            child
            for child in descendants
            if child.trend.growth_bytes
            >= min(THRESHOLDS.min_leak_bytes, THRESHOLDS.significant_fraction * growth.trend.growth_bytes)
        ]
        is_covered = (
            sum(child.trend.measured_bytes for child in large)
            >= THRESHOLDS.majority_fraction * growth.trend.measured_bytes
        )
        # A parent's trend can be the sum of a leak in one descendant and a one-off increase in another.
        has_leak = any(
            child.trend.is_sustained and child.trend.growth_bytes >= THRESHOLDS.min_leak_bytes for child in large
        )
        return descendants if is_covered or has_leak or growth.increase_count < 2 else [growth]

    selected = [descendant for growth in children.pop(-1, []) for descendant in select_growths(growth)]
    selected.sort(key=lambda growth: -growth.trend.growth_bytes)
    return [
        growth
        for index, growth in enumerate(selected)
        if not any(_is_same_container(growth, other) for other in selected[:index])
    ]
