"""Lines of JSON over a socket. Nothing that arrives here can run code."""

from __future__ import annotations

import json
import socket
import threading
from typing import Any

_LONGEST_MESSAGE = 2**20


class JsonSocket:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        self.raw = connection
        self._received = b""
        self._unsent = b""
        self._lock = threading.Lock()

    def send(self, kind: str, **fields: Any) -> None:
        """Never waits or raises: the far end may be frozen or gone. The rest goes next time."""
        with self._lock:
            if kind != "beat" or not self._unsent:
                self._unsent += json.dumps({"kind": kind, **fields}).encode() + b"\n"
            try:
                self._unsent = self._unsent[self.raw.send(self._unsent) :]
            except BlockingIOError:
                pass
            except OSError:
                self._unsent = b""

    def receive(self) -> list[dict[str, Any]] | None:
        """Return the messages that have arrived, or None if the far end is gone or no peer."""
        try:
            data = self.raw.recv(2**16)
            *lines, self._received = (self._received + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except BlockingIOError:
            return []
        except (OSError, ValueError, RecursionError):
            return None
        sound = all(isinstance(message, dict) for message in messages)
        return messages if data and sound and len(self._received) < _LONGEST_MESSAGE else None
