"""Imported by a fork server after the job's preloads, so that its workers share the pages of fitprobe's modules."""

from contextlib import suppress

with suppress(Exception):  # the server survives only an `ImportError`
    from fitprobe.recording.worker_monitor import preload_snapshot_modules

    preload_snapshot_modules()
