"""Messages between two ranks. Unlike a collective, a link can be idle for hours and still notice that its peer died."""

import pickle
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

SILENCE = timedelta(seconds=120)
"""A rank that has not been heard for this long is lost. One whose process ends is missed at once."""
_HEARTBEAT_SECONDS = 5


class Link:
    def __init__(self, group: Any, peer: int, deliver: Callable[[Any], None], ended: Callable[[], None]) -> None:
        """`deliver` gets each message in order, and then `ended` is called, both on a thread of the link's own."""
        self._group, self._peer, self._deliver, self._ended = group, peer, deliver, ended
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=t, name="pawl-link", daemon=True) for t in (self._read, self._write)]
        for thread in self._threads:
            thread.start()

    def send(self, message: Any) -> None:
        self._outbox.put(pickle.dumps(message))

    def close(self) -> None:
        """Waits for the peer to answer, as a thread left inside gloo would abort the process at its exit."""
        self._outbox.put(None)
        for thread in self._threads:
            thread.join()

    def _write(self) -> None:
        """What is ready goes as one list, so that a group's requests are batched. An empty list is a heartbeat."""
        ready: list[bytes | None] = []
        with suppress(RuntimeError):  # the reader reports it
            while None not in ready:
                ready = []
                with suppress(queue.Empty):
                    ready.append(self._outbox.get(timeout=_HEARTBEAT_SECONDS))
                    while True:
                        ready.append(self._outbox.get_nowait())
                payload = torch.frombuffer(bytearray(pickle.dumps(ready)), dtype=torch.uint8)
                dist.send(torch.tensor(len(payload)), self._peer, self._group)
                dist.send(payload, self._peer, self._group)

    def _read(self) -> None:
        received: list[bytes | None] = []
        try:
            with suppress(RuntimeError):
                while None not in received:
                    dist.recv(size := torch.tensor(0), self._peer, self._group)
                    dist.recv(payload := torch.empty(int(size), dtype=torch.uint8), self._peer, self._group)
                    received = pickle.loads(payload.numpy().tobytes())
                    for message in filter(None, received):
                        self._deliver(pickle.loads(message))
        finally:
            self._outbox.put(None)
            self._ended()
