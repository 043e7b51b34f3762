"""The options of the traced blocks that share one recording."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fitprobe.tracefile.schema import Sample
from fitprobe.tracefile.steps import END_BOUNDARY


class Block:
    def __init__(self, model: object, snapshot_every: int | None, *, epoch_logs: bool) -> None:
        self.get_model: Callable[[], Any] = lambda: None
        with suppress(TypeError):  # None, or another object that cannot be a model
            self.get_model = weakref.ref(model)
        self.snapshot_every, self.epoch_logs = snapshot_every, epoch_logs
        self.first_sample: Sample | None = None
        self._boundary_count = 0

    def count_boundary(self, sample: Sample) -> bool:
        """Return whether `snapshot_every` asks for a snapshot at this boundary."""
        self.first_sample = self.first_sample or sample
        index, self._boundary_count = self._boundary_count, self._boundary_count + 1
        return self.snapshot_every is not None and (index % self.snapshot_every == 0 or sample.boundary == END_BOUNDARY)


class ActiveBlocks:
    """Where options conflict, those of the newest block apply."""

    def __init__(self) -> None:
        self.needs_every_boundary = False
        self._blocks: tuple[Block, ...] = ()  # newest first; replaced as a whole, since other threads iterate it

    def add_block(self, block: Block) -> None:
        self._set_blocks(block, *self._blocks)

    def remove_block(self, block: Block) -> None:
        self._set_blocks(*(other for other in self._blocks if other is not block))

    def get_model(self) -> Any:
        return next((model for block in self._blocks if (model := block.get_model()) is not None), None)

    def get_epoch_log_baseline(self) -> Sample | None:
        """Return the first sample of the block that has `epoch_logs` set, if there is one."""
        return next((block.first_sample for block in self._blocks if block.epoch_logs), None)

    def count_boundary(self, sample: Sample) -> bool:
        """Count the boundary in every block, and return whether any asks for a snapshot."""
        return sum(block.count_boundary(sample) for block in self._blocks) > 0

    def _set_blocks(self, *blocks: Block) -> None:
        self._blocks, self.needs_every_boundary = blocks, any(block.snapshot_every for block in blocks)
