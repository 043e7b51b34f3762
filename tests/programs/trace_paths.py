"""Uses a trace path from a separate process. Usage: trace_paths.py SCENARIO [PATH]"""

import sys
from pathlib import Path

import fitprobe
from fitprobe.tracefile.paths import reserve_path
from fitprobe.tracefile.writer import Writer

match sys.argv[1:]:
    case ["reserve", path]:
        reserve_path(Path(path))
    case ["append", path]:
        Writer(Path(path), sys.exit, reserved=True).close()
    case ["trace", path]:
        with fitprobe.trace(path=path) as session:
            pass
        print(session.path)
    case ["noop"]:
        pass
    case arguments:
        sys.exit(f"unknown scenario: {arguments}")
