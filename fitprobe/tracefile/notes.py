"""The limitations and failures that a recording reports. `str` gives the display text, which no code parses."""

from fitprobe.tracefile.fields import OpenStrEnum, Record


class NoteCode(OpenStrEnum):
    TEXT = "text"  # from a format 1 trace
    INTERNAL_ERROR = "internal error"
    WRITE_FAILED = "write failed"
    TRACE_RESTORED = "trace restored"
    NO_PROC = "no proc"
    NO_MALLOC_COUNTERS = "no malloc counters"
    BOUNDARY_SKIPPED = "boundary skipped"
    ADAPTER_DISABLED = "adapter disabled"
    SNAPSHOT_SKIPPED = "snapshot skipped"
    FULL_HEAP_SKIPPED = "full heap skipped"
    SNAPSHOT_TRUNCATED = "snapshot truncated"
    SNAPSHOTS_DOWNSAMPLED = "snapshots downsampled"
    TRACER_SKIPPED = "tracer skipped"
    MEMRAY_UNAVAILABLE = "memray unavailable"
    JOB_REPLACED = "job replaced"
    NO_OOM_COUNTER = "no oom counter"
    NO_OOM_KILL = "no oom kill"


NOTE_TEMPLATES = {
    NoteCode.TEXT: "{}",
    NoteCode.INTERNAL_ERROR: "fitprobe failed while {} ({} at {}).",
    NoteCode.WRITE_FAILED: "The trace could not be written ({}); it is kept in memory until a write succeeds.",
    NoteCode.TRACE_RESTORED: "The trace file was deleted during the run and has been written again.",
    NoteCode.NO_PROC: "/proc is unavailable, so mapped files count as memory and peaks between samples are missed.",
    NoteCode.NO_MALLOC_COUNTERS: (
        "malloc is not from glibc 2.33 or later, so used and freed native memory are not distinguished."
    ),
    NoteCode.BOUNDARY_SKIPPED: "A boundary has no sample: another thread held the lock for over {} s.",
    NoteCode.ADAPTER_DISABLED: "Later snapshots omit the sizes from {}, which failed.",
    NoteCode.SNAPSHOT_SKIPPED: "Snapshot skipped: {}.",
    NoteCode.FULL_HEAP_SKIPPED: "Snapshots omit garbage and library state, since {}.",
    NoteCode.SNAPSHOT_TRUNCATED: "A snapshot omits the contents of a very deep or very large structure.",
    NoteCode.SNAPSHOTS_DOWNSAMPLED: "Of {} snapshots, about {} were read, evenly spaced.",
    NoteCode.TRACER_SKIPPED: "The {} tracer was skipped, since memory was short.",
    NoteCode.MEMRAY_UNAVAILABLE: (
        "No native library is named: memray is not installed, or a debugger, coverage tool or profiler is running."
    ),
    NoteCode.JOB_REPLACED: (
        "The recording stopped early: native code called exit(), or the job replaced itself with a program that is "
        "not a Python with fitprobe installed."
    ),
    NoteCode.NO_OOM_COUNTER: (
        "The cause of the SIGKILL is unknown: this system has no per-cgroup count of out-of-memory kills."
    ),
    NoteCode.NO_OOM_KILL: (
        "The cause of the SIGKILL is unknown: the kernel counted no out-of-memory kill in the job's cgroup, but it "
        "does not count those of user-space killers such as systemd-oomd, earlyoom or a scheduler."
    ),
}


class Note(Record, frozen=True, tag=10):
    code: NoteCode
    arguments: tuple[str, ...] = ()

    def __str__(self) -> str:
        try:
            return NOTE_TEMPLATES[self.code].format(*self.arguments)
        except LookupError:  # a later release wrote it
            return f"Note from the recording: {', '.join([self.code.value, *self.arguments])}."
