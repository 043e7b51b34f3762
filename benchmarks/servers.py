"""Compares the latency of a leaking uvicorn server on localhost with and without fitprobe."""

import http.client
import os
import signal
import socket
import time
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from rich.progress import Progress

from benchmarks import isolated_process, paired_run
from benchmarks.options import Options
from benchmarks.section import Section, Target, format_spread, format_table
from benchmarks.tools import BASELINE, TOOLS

REQUESTS_PER_SECOND = 200
LEAKED_BYTES_PER_REQUEST = 20_000
MAX_LATENCY_RATIO = 1.5
PERCENTILES = (50, 99, 100)
PORT_FILENAME = "port"
RETAINED = []


def run_benchmark(options: Options, progress: Progress) -> Section:
    if not find_spec("uvicorn"):
        return Section("The `servers` section needs uvicorn.", None)
    runs = {BASELINE: [], "fitprobe": []}
    for tool in progress.track(list(runs) * options.repeats, description="servers"):
        runs[tool].append(_measure_latencies(tool, options.server_seconds))
    rows = [
        [
            tool,
            *(format_spread(values, ".1f", " ms") for values in zip(*(times for times, _ in results), strict=True)),
            ", ".join(sorted({verdict for _, verdict in results if verdict})),
        ]
        for tool, results in runs.items()
    ]
    ratios = [traced[0][1] / bare[0][1] for bare, traced in zip(*runs.values(), strict=True)]
    parts = [
        "## Server",
        f"{REQUESTS_PER_SECOND} requests a second for {options.server_seconds:g} s, each of which leaks "
        f"{LEAKED_BYTES_PER_REQUEST // 1000} kB. A latency runs from the time at which the request was due.",
        format_table(["Tool", "Median", "p99", "Maximum", "Verdict"], rows),
    ]
    target = Target("Leaking server: p99 latency, of the untraced one", ratios, MAX_LATENCY_RATIO)
    return Section("\n\n".join(parts), runs, targets=[target])


def _measure_latencies(tool: str, seconds: float) -> tuple[list[float], str | None]:
    """Return the latency in milliseconds at each of `PERCENTILES`, and the tool's verdict."""
    with isolated_process.start_call(serve_requests, tool, cores=paired_run.split_cores()[0]) as call:
        port_path = call.directory / PORT_FILENAME
        while not port_path.exists():
            if call.process.poll() is not None:
                call.wait_for_result()
            time.sleep(0.1)
        with closing(http.client.HTTPConnection("127.0.0.1", int(port_path.read_text()))) as connection:
            _send_request(connection)  # waits for the server to start
            start_time, latencies = time.perf_counter(), []
            for index in range(round(seconds * REQUESTS_PER_SECOND)):
                due_time = start_time + index / REQUESTS_PER_SECOND
                time.sleep(max(0, due_time - time.perf_counter()))
                _send_request(connection)
                latencies.append(1000 * (time.perf_counter() - due_time))
        call.process.send_signal(signal.SIGINT)
        return np.percentile(latencies, PERCENTILES).tolist(), call.wait_for_result()


def _send_request(connection: http.client.HTTPConnection) -> None:
    connection.request("GET", "/")
    connection.getresponse().read()


def serve_requests(tool: str) -> str | None:
    import uvicorn

    weights = np.full((256, 256), 1 / 256, np.float32)

    async def handle_request(scope, receive, send):
        scores = np.tanh(weights @ weights).ravel()
        RETAINED.append(scores[: LEAKED_BYTES_PER_REQUEST // scores.itemsize].copy())
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
        await send({"type": "http.response.body"})

    server = uvicorn.Server(uvicorn.Config(handle_request, lifespan="off", log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        Path(f"{PORT_FILENAME}.new").write_text(str(listener.getsockname()[1]))
        os.rename(f"{PORT_FILENAME}.new", PORT_FILENAME)
        with TOOLS[tool].attach(None) as attachment, suppress(KeyboardInterrupt):
            server.run([listener])
    return attachment.verdict
