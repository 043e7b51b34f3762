"""One leak, traced through each entry point. Usage: entry_points.py ENTRY_POINT"""

import asyncio
import json
import sys
import time

import numpy as np

embeddings = []


def train_epoch():
    embeddings.append(np.ones(5_000_000, "uint8"))  # the line to change


def train_model(epoch_count=12):
    import fitprobe

    for _ in range(epoch_count):
        train_epoch()
        fitprobe.mark("round")


def use_block():
    import fitprobe

    with fitprobe.trace() as session:
        train_model()
        print("RESULTS", json.dumps(session.report))


def use_start_and_stop():
    import fitprobe

    session = fitprobe.start_trace()
    train_model()
    assert fitprobe.stop_trace() is session


def use_start_until_exit():
    import fitprobe

    fitprobe.start_trace()
    train_model()


def use_decorator():
    import fitprobe

    fitprobe.trace()(train_model)()


def use_coroutine_decorator():
    import fitprobe

    @fitprobe.trace()
    async def train_later():
        train_model()

    asyncio.run(train_later())


def wait_for_attach():
    """Leaks without importing fitprobe, and prints the state that hooks would change for each line of input."""
    import select
    import threading

    tables = [np.ones(60_000_000, "uint8")]
    print("READY", len(tables), flush=True)
    while True:
        if "fitprobe" in sys.modules and len(embeddings) < 300:
            train_epoch()
        if select.select([sys.stdin], [], [], 0.1)[0]:
            if not sys.stdin.readline():
                return
            tools = [sys.monitoring.get_tool(tool_id) for tool_id in range(6)]
            finders = [finder for finder in sys.meta_path if "fitprobe" in type(finder).__module__]
            print(json.dumps([threading.active_count(), len(finders), any(tools), bool(sys.getprofile())]), flush=True)


def block_in_native_call():
    print("READY", flush=True)
    time.sleep(2.5)


def main():
    train_model()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
