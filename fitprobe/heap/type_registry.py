"""The framework-specific rules that adapters supply to a heap traversal."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct, field

from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.schema import MemoryKind, ObjectRole

if TYPE_CHECKING:  # both import numpy, which starting a recording must not
    from fitprobe.heap.addresses import IntArray
    from fitprobe.heap.graph import Graph
    from fitprobe.heap.heap_view import HeapView
    from fitprobe.heap.roots import Roots

MIN_WEIGHT_SHAPE_ELEMENTS = 64  # a smaller array matches the shape of some bias by chance


class Payload(NamedTuple):
    """Memory outside the Python heap that an object owns."""

    kind: MemoryKind
    bytes: int
    label: ContentLabel = ContentLabel(ContentKind.OBJECT)
    buffer_address: int = 0  # set if the buffer may be shared
    on_device: bool = False


SizeFunction = Callable[[Any], list[Payload]]

OwnershipHook = Callable[["HeapView"], tuple["IntArray", "IntArray"]]
"""Returns nodes that native code refers to, and the node that owns each. Runs in full-heap snapshots only."""

ClassificationHook = Callable[["HeapView"], None]
"""Corrects the roles and memory kinds that depend on an object's referrers. Runs before the forest is built."""


class TypeRegistry(Struct):
    """An entry for a class also applies to its subclasses."""

    size_functions: dict[type, SizeFunction] = field(default_factory=dict)
    roles: dict[type, ObjectRole | None] = field(default_factory=dict)  # None overrides the role of a base class
    global_state_types: list[type] = field(default_factory=list)  # never owned by a path from a user root
    # Global state that many objects refer to. As a root it has one path, by this name, in every snapshot.
    library_roots: dict[str, object] = field(default_factory=dict)
    weight_shapes: set[tuple[int, ...]] = field(default_factory=set)
    input_addresses: set[int] = field(default_factory=set)  # of the tensors that datasets were created from
    graph_hooks: list[Callable[["Graph", "Roots"], None]] = field(default_factory=list)  # run before the sizes are read
    ownership_hooks: list[OwnershipHook] = field(default_factory=list)
    classification_hooks: list[ClassificationHook] = field(default_factory=list)

    def add_weight_shapes(self, shapes: Iterable[tuple[int, ...]]) -> None:
        self.weight_shapes.update(shape for shape in shapes if math.prod(shape) >= MIN_WEIGHT_SHAPE_ELEMENTS)

    def is_weight_shaped(self, shape: tuple[int, ...]) -> bool:
        return shape in self.weight_shapes

    def build_tensor_payload(
        self, dtype: str, shape: tuple[int, ...], device: str, size_bytes: int, buffer_address: int = 0
    ) -> Payload:
        kind = MemoryKind.WEIGHT_TENSOR if self.is_weight_shaped(shape) else MemoryKind.TENSOR
        return Payload(
            kind,
            size_bytes,
            ContentLabel(ContentKind.TENSOR, dtype=dtype, shape=shape, device=device),
            buffer_address,
            not device.upper().startswith("CPU"),
        )
