"""Handles WSGI requests that leak 4 MB a second, and counts those that end while a snapshot is under way."""

import io
import threading
import time
from unittest import mock
from wsgiref.handlers import SimpleHandler

from process_state import print_results

import fitprobe
from fitprobe.heap.snapshots import Snapshotter

responses, is_in_snapshot = [], threading.Event()


def handle_request(environ, start_response):
    time.sleep(0.01)
    responses.append(b"x" * (40_000 + len(responses)))  # the line to change
    start_response("200 OK", [])
    return [b""]


def main():
    def note_snapshot(snapshotter, *arguments, take_snapshot=Snapshotter.take_snapshot, **keywords):
        is_in_snapshot.set()
        time.sleep(0.05)  # longer than a request
        is_in_snapshot.clear()
        return take_snapshot(snapshotter, *arguments, **keywords)

    concurrent_count = 0
    with mock.patch.object(Snapshotter, "take_snapshot", note_snapshot), fitprobe.trace():
        for _ in range(600):
            SimpleHandler(io.BytesIO(), io.BytesIO(), io.StringIO(), {"SERVER_PROTOCOL": "HTTP/1.1"}).run(
                handle_request
            )
            concurrent_count += is_in_snapshot.is_set()
    print_results(concurrent_count=concurrent_count)


main()
