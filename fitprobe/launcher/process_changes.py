"""Keeps a job under `fitprobe run` traced when it calls `os.exec*` or becomes a daemon."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from fitprobe.launcher.request import build_environment
from fitprobe.runtime import fork_hooks
from fitprobe.runtime.background_thread import BackgroundThread
from fitprobe.runtime.patching import MethodPatcher

MAX_DAEMON_POLLS = 100  # a daemon's parent exits at once; a worker that only calls `setsid` is not watched for long


def follow_exec(request: dict[str, Any]) -> None:
    """Pass the request on to the program that replaces this process. All of `os.exec*` call these two functions."""
    pid, execve, patcher = os.getpid(), os.execve, MethodPatcher()

    def replace_process(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if os.getpid() != pid:
            return original(*arguments, **keywords)
        values = dict(zip(("path", "argv", "env"), arguments, strict=False)) | keywords
        variables: Mapping[Any, Any] = values.pop("env", os.environ)
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
        return execve(**values, env=build_environment(environment, request | {"replaced_pid": pid}))

    for name in ("execv", "execve"):
        patcher.wrap_method(os, name, replace_process, ())


def follow_daemon(start_session: Callable[[], None]) -> None:
    """Call `start_session` in a forked descendant that has called `os.setsid`, once the job's process has exited."""
    if hasattr(os, "setsid"):
        MethodPatcher().wrap_method(os, "setsid", _DaemonWatcher(start_session).create_session, ())


class _DaemonWatcher:
    def __init__(self, start_session: Callable[[], None]) -> None:
        self._start_session, self._job_pid = start_session, os.getpid()
        self._remaining_polls = 0

    def create_session(self, setsid: Callable[[], None]) -> None:
        setsid()
        if os.getpid() != self._job_pid and not self._remaining_polls:
            self._remaining_polls = MAX_DAEMON_POLLS
            fork_hooks.child_hooks.append(self._start_polling)  # a daemon often forks once more
            self._start_polling()

    def _start_polling(self) -> None:
        if self._remaining_polls:
            self._thread = BackgroundThread(self._poll_job)
            self._thread.start()

    def _poll_job(self) -> None:
        self._remaining_polls -= 1
        try:
            os.kill(self._job_pid, 0)
        except OSError:
            self._remaining_polls = 0
            self._start_session()
        if not self._remaining_polls:
            self._thread.stop()
