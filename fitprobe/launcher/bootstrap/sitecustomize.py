"""Python imports this before the job's first line, because the supervisor has put its directory on PYTHONPATH."""

import importlib.util
import json
import os
import sys


def _restore_environment(python_path: str | None) -> None:
    """Restore the user's PYTHONPATH and `sys.path`, so that the job's child processes are not traced."""
    if python_path is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = python_path
    sys.path.remove(os.path.dirname(__file__))


def _import_shadowed_sitecustomize() -> None:
    bootstrap_module = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, bootstrap_module)  # the import in progress expects an entry


def _start_tracing() -> None:
    request = json.loads(os.environ.pop("FITPROBE_RUN"))
    _restore_environment(request["python_path"])
    try:
        _import_shadowed_sitecustomize()
    finally:
        # After `os.exec*` this can be a child of the job, or a Python without fitprobe.
        if request.get("replaced_pid", os.getpid()) == os.getpid() and importlib.util.find_spec("fitprobe"):
            from fitprobe.launcher.job_startup import trace_until_exit

            trace_until_exit(request)


if __name__ == "sitecustomize":
    _start_tracing()
