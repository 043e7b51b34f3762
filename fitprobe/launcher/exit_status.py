"""Waits for the job to exit, and distinguishes an out-of-memory kill from any other SIGKILL."""

import signal
import subprocess
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.schema import End

POLL_INTERVAL_SECONDS = 5

_EXEC_CAUSE = "exec() or exit()"
_EXEC_NOTE = Note(NoteCode.JOB_REPLACED)


@dataclass(frozen=True)
class ExitStatus:
    returncode: int  # negative for a signal
    has_oom_kill: bool | None  # in the job's cgroup as the job ended; None when the system has no such counter

    def build_records(self, *, has_exit_marker: bool = False) -> list[Note | End]:
        """Return the last records for a job that wrote no `End`, as after a kill; none after a failing `os._exit`."""
        if self.returncode > 0:
            return []
        if self.returncode == 0:
            return [End()] if has_exit_marker else [_EXEC_NOTE, End(killed_by=_EXEC_CAUSE)]
        name = next(
            (member.name for member in signal.Signals if member == -self.returncode), f"signal {-self.returncode}"
        )
        if name != "SIGKILL":
            return [End(killed_by=name)]
        if self.has_oom_kill:
            return [End(killed_by=name, out_of_memory=True)]
        return [
            Note(NoteCode.NO_OOM_COUNTER if self.has_oom_kill is None else NoteCode.NO_OOM_KILL),
            End(killed_by=name),
        ]


def wait_for_exit(job: subprocess.Popen[bytes], root: Path = Path("/")) -> ExitStatus:
    from fitprobe.collectors.cgroup import read_oom_kill_count  # lazy: the other commands need no collector

    # The job inherits this process's cgroup. Other processes share it, so only a kill in the last two intervals counts.
    recent_counts = deque([read_oom_kill_count(root)], maxlen=2)
    while True:
        try:
            returncode = job.wait(POLL_INTERVAL_SECONDS)
        except subprocess.TimeoutExpired:
            recent_counts.append(read_oom_kill_count(root))
        else:
            before, after = recent_counts[0], read_oom_kill_count(root)
            return ExitStatus(returncode, None if before is None or after is None else after > before)
