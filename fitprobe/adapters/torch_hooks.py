"""Keeps `torch.compile` from tracing fitprobe's hooks. From PyTorch 2.7, that does not import the compiler."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def hide_callback(callback: Callable[..., None]) -> Callable[..., None]:
    """Return a function that runs `callback`, and all that it calls, uncompiled."""
    return callback if _skip_code(callback, callee_action="SKIP") else _UncompiledCallback(callback)


def hide_wrapper(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs `wrapper` uncompiled, while what it calls is compiled as without it."""
    return wrapper if _skip_code(wrapper, callee_action="DEFAULT") else torch._disable_dynamo(wrapper, recursive=False)


def _skip_code(function: Callable[..., Any], callee_action: str) -> bool:
    """Flag the code of `function`, which costs nothing per call. Return False before PyTorch 2.7, which cannot."""
    eval_frame = torch._C._dynamo.eval_frame
    if not hasattr(eval_frame, "set_code_exec_strategy"):
        return False
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, getattr(actions, callee_action))
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return True


class _UncompiledCallback:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._is_hidden = function, False

    def __call__(self, *arguments: object) -> None:
        if not self._is_hidden and hasattr(sys.modules.get("torch._dynamo"), "disable"):
            self._function, self._is_hidden = torch._dynamo.disable(partial(self._function)), True
        self._function(*arguments)
