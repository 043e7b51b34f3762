"""Starts the recording in the job's process, before the job's first line."""

import atexit
import json
import os
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from fitprobe.launcher.exit_marker import install_exit_marker
from fitprobe.launcher.process_changes import follow_daemon, follow_exec
from fitprobe.tracefile.paths import restart_trace


def trace_until_exit(request: dict[str, Any]) -> None:
    # The last snapshot may be the first to import scipy, and with it this module, which refuses that at exit.
    import concurrent.futures.thread  # noqa: F401

    path = Path(request["trace"])
    if "replaced_pid" in request:
        restart_trace(path)
    _start_session(path, request["snapshot_every"], reserved=True)
    install_exit_marker(path)
    follow_exec(request)
    daemon_path = path.with_stem(f"{path.stem}.daemon")
    follow_daemon(lambda: _start_session(daemon_path, request["snapshot_every"], reserved=False))


def _start_session(path: Path, snapshot_every: int | None, *, reserved: bool) -> None:
    from fitprobe.session import Session, estimate_failed_step, get_uncaught_exception

    session = Session(None, path=path, snapshot_every=snapshot_every, reserved=reserved, print_report=False)
    session.__enter__()
    pid = os.getpid()

    # Unlike `atexit`, this runs before PyTorch unregisters its operators.
    threading._register_atexit(lambda: estimate_failed_step(get_uncaught_exception()))  # type: ignore[attr-defined]

    @atexit.register  # the first to be registered runs last, while the job's globals are still alive
    def finish_session() -> None:
        if os.getpid() == pid:
            _restore_script_name()
            session.__exit__(None, get_uncaught_exception(), None)


def load_job() -> CodeType | str:
    """Start the recording and return the job's code, for `python -c` to execute in `__main__`.

    This replaces `sitecustomize` under `-I`, `-E` and `-S`. The arguments are `-- SCRIPT ...` or `-m MODULE ...`.
    """
    _, mode, target, *arguments = sys.argv
    options = sys.orig_argv[: -len(sys.argv) - 1]
    if mode == "-m":
        sys.argv[:], sys.orig_argv[:] = ["-m", *arguments], [*options, "-m", target, *arguments]
        directory, code = os.getcwd(), _format_module_call(target, sets_argv=True)
    else:
        sys.argv[:], sys.orig_argv[:] = [target, *arguments], [*options, target, *arguments]
        directory, code = os.path.dirname(os.path.realpath(target)), ""
    trace_until_exit(json.loads(os.environ.pop("FITPROBE_RUN")))
    if not sys.flags.safe_path:
        sys.path[0] = directory
    return code or _load_script(os.path.join(os.getcwd(), target))


def _load_script(path: str) -> CodeType | str:
    from pkgutil import get_importer

    if get_importer(path) is not None:  # a directory or a zip file with a `__main__` module
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        return _format_module_call("__main__", sets_argv=False)
    loader = SourceFileLoader("__main__", path)
    vars(sys.modules["__main__"]).update(__file__=path, __loader__=loader)
    if sys.version_info < (3, 15):
        vars(sys.modules["__main__"])["__cached__"] = None
    return compile(loader.get_data(path), path, "exec", dont_inherit=True)


def _format_module_call(name: str, *, sets_argv: bool) -> str:
    """Return the call that CPython makes for `-m`. The public `runpy.run_module` uses a temporary `__main__`."""
    return f"__import__('runpy')._run_module_as_main({name!r}, {sets_argv})"


def _restore_script_name() -> None:
    """Restore `__main__.__file__`, which Python deletes when the script ends. It identifies user globals."""
    main_globals = vars(sys.modules["__main__"])
    if file := getattr(main_globals.get("__loader__"), "path", None):
        main_globals.setdefault("__file__", file)
