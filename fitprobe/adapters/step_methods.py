"""Counts the trials of tuners and the requests of servers, each of which ends with the call of one method."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.tracefile.steps import Step

# By module: the class, or "" for a function of the module, the method and the step that it ends.
STEP_METHODS = {
    "optuna.study._optimize": ("", "_run_trial", Step.TRIAL),
    "optuna.study.study": ("Study", "tell", Step.TRIAL),
    "keras_tuner.src.engine.oracle": ("Oracle", "end_trial", Step.TRIAL),
    "uvicorn.protocols.http.h11_impl": ("H11Protocol", "on_response_complete", Step.REQUEST),
    "uvicorn.protocols.http.httptools_impl": ("HttpToolsProtocol", "on_response_complete", Step.REQUEST),
    "wsgiref.handlers": ("BaseHandler", "run", Step.REQUEST),
    "gunicorn.http.wsgi": ("Response", "close", Step.REQUEST),
    "waitress.task": ("WSGITask", "execute", Step.REQUEST),
    "werkzeug.serving": ("WSGIRequestHandler", "run_wsgi", Step.REQUEST),
}


class StepMethodAdapter(Adapter):
    def __init__(self, sink: EventSink, module: ModuleType) -> None:
        super().__init__(sink)
        class_name, method_name, self._step = STEP_METHODS[module.__name__]
        self.patch_method(getattr(module, class_name) if class_name else module, method_name, self._count_step)

    def _count_step(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        (self.sink.complete_call if self._step is Step.TRIAL else self.sink.count_step)(self._step)
        return result
