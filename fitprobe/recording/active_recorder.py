"""The one active recorder of this process, which nested and concurrent blocks share, and its fork hooks."""

import threading
from contextlib import ExitStack
from pathlib import Path

from fitprobe.recording.blocks import Block
from fitprobe.recording.event_dispatcher import SnapshotCallback
from fitprobe.recording.recorder import FORK_ACTIVITY, Recorder
from fitprobe.runtime import fork_hooks
from fitprobe.runtime.error_guard import ErrorGuard
from fitprobe.tracefile.schema import End

# Waiting for the dispatcher's lock is bounded, since its owner may be blocked on a lock that the caller holds.
LOCK_TIMEOUT_SECONDS = 10


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.recorder: Recorder | None = None
        self.block_count = 0


state = _State()


def enter_block(
    new_recorder: Recorder, block: Block, path: Path, *, reserved: bool, on_snapshot: SnapshotCallback
) -> tuple[Recorder, int]:
    """Join the active recording, or start `new_recorder`. Return the recorder and the block's first sample index."""
    with state.lock:
        (state.recorder or new_recorder).blocks.add_block(block)
        if (recorder := state.recorder) is None:
            new_recorder.start(path, reserved=reserved, on_snapshot=on_snapshot)
            _activate_recorder(new_recorder)
            recorder, first_sample_index = new_recorder, 0
        else:
            first_sample_index = recorder.begin_range()
        state.block_count += 1
        return recorder, first_sample_index


def exit_block(recorder: Recorder, block: Block, error: BaseException | None) -> tuple[End, bytes]:
    """Return the block's `End` record and the contents of the trace. The last block stops the recording."""
    with state.lock:
        state.block_count -= 1
        if state.block_count:
            try:
                return recorder.end_range(error), recorder.read_contents()
            finally:
                recorder.blocks.remove_block(block)
        _deactivate_recorder()
        return recorder.stop(error)


def pause_sampling(resume_stack: ExitStack) -> None:
    """Pause the active recorder, if there is one, until `resume_stack` closes."""
    if recorder := state.recorder:
        recorder.pause_sampling(resume_stack, LOCK_TIMEOUT_SECONDS)


def _prepare_fork(after_fork: ExitStack) -> None:
    if recorder := state.recorder:
        recorder.prepare_fork(after_fork, LOCK_TIMEOUT_SECONDS)


def _detach_in_child() -> None:
    state.lock, state.block_count = threading.RLock(), 0
    if recorder := state.recorder:
        _deactivate_recorder()
        with ErrorGuard()(FORK_ACTIVITY):
            recorder.detach_in_child()


def _activate_recorder(recorder: Recorder) -> None:
    state.recorder = recorder
    fork_hooks.before_fork_hooks.append(_prepare_fork)


def _deactivate_recorder() -> None:
    state.recorder = None
    fork_hooks.before_fork_hooks.remove(_prepare_fork)


fork_hooks.child_hooks.append(_detach_in_child)
