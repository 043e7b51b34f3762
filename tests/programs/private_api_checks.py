"""Evaluates the checks of the other `private_api_*.py` programs."""

import json
import linecache
import traceback


def find_frame_locals(function_name):
    """Return the locals of the innermost active call of `function_name`, or {} if there is none."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next((frame.f_locals for frame in frames if frame.f_code.co_name == function_name), {})


def evaluate_check(check):
    try:
        return bool(check())
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        return repr(error)


def describe_check(check):
    code = check.__code__
    return f"line {code.co_firstlineno}: {linecache.getline(code.co_filename, code.co_firstlineno).strip()}"


def print_results(*checks):
    """Print True, False or the exception for each check, so that one failure does not hide the others."""
    print("RESULTS", json.dumps({describe_check(check): evaluate_check(check) for check in checks}))
