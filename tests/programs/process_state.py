"""Helper module: reads the process-wide state that a traced block must restore."""

import _tracemalloc
import gc
import json
import multiprocessing.process
import os
import signal
import subprocess
import sys
import tempfile
import threading
import tracemalloc

import psutil

MONITORING_TOOL_COUNT = 6

# A directory of this process alone, so that the files of concurrent jobs are not counted.
tempfile.tempdir = os.path.abspath("temporary")
os.makedirs(tempfile.tempdir, exist_ok=True)


def list_monitoring_tools():
    if sys.version_info < (3, 12):
        return []
    return [sys.monitoring.get_tool(tool_id) for tool_id in range(MONITORING_TOOL_COUNT)]


def read_process_state():
    return {
        "import hooks": [hook for hook in sys.meta_path if type(hook).__module__.startswith("fitprobe")],
        "process hooks": (subprocess.Popen.__init__, multiprocessing.process.BaseProcess.start),
        "trace hooks": (sys.gettrace(), threading.gettrace()),
        "profile hooks": (sys.getprofile(), threading.getprofile(), hasattr(threading.Thread, "_name")),
        "monitoring tools": list_monitoring_tools(),
        "tracemalloc": (tracemalloc.start, tracemalloc.is_tracing, _tracemalloc.is_tracing()),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_debug(), list(gc.callbacks)),
        "switch interval": sys.getswitchinterval(),
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": [thread for thread in threading.enumerate() if thread.name == "fitprobe"],
        "open files": [file.path for file in psutil.Process().open_files() if file.path.endswith((".bin", "status"))],
        "temporary files": [name for name in os.listdir(tempfile.tempdir) if name.startswith("fitprobe")],
    }


def list_state_changes(initial_state):
    return [name for name, value in read_process_state().items() if value != initial_state[name]]


def print_results(**results):
    print("RESULTS", json.dumps(results), flush=True)
