"""Showing a running engine's counts to its own user, and to no one else.

Each worker listens on a Unix socket, in a temporary folder that only its user can enter. That needs no route in the
engine's HTTP server, works with any front end, and costs a step nothing.
"""

import atexit
import json
import logging
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_PREFIX, _SOCKET = "tilestep-counts-", "socket"
_TIMEOUT_SECONDS = 10
_publishing: set[int] = set()  # Process ids, since a forked child has none of its parent's threads.


def publish(name: str, counts: Callable[[], Any], logger: logging.Logger) -> None:
    """Answer `read_published` from now on. A process publishes once, and a failure costs only a warning."""
    if os.getpid() in _publishing:
        return
    _publishing.add(os.getpid())
    try:
        listener = _listen()
    except OSError as error:
        logger.warning("`tilestep counts` will not see this worker: %s", error)
        return

    def answer() -> None:
        while True:
            connection, _ = listener.accept()
            with suppress(OSError), connection:
                connection.sendall(json.dumps({"worker": name, "pid": os.getpid(), "counts": counts()}).encode())

    threading.Thread(target=answer, name="tilestep-counts", daemon=True).start()


def read_published() -> list[dict[str, Any]]:
    """The "worker", "pid" and "counts" of each of this user's workers on this machine."""
    workers = []
    for connection in _connect_to_each():
        with connection, connection.makefile("rb") as stream:
            workers.append(json.load(stream))
    return sorted(workers, key=lambda worker: worker["pid"])


def _listen() -> socket.socket:
    for connection in _connect_to_each():  # This clears away what killed workers have left.
        connection.close()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(folder / "new"))
    listener.listen()
    (folder / "new").rename(folder / _SOCKET)  # A socket with this name that refuses a connection is dead.
    return listener


def _connect_to_each() -> list[socket.socket]:
    connections = []
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_TIMEOUT_SECONDS)
        try:
            if folder.lstat().st_uid != os.getuid():
                raise PermissionError
            connection.connect(str(folder / _SOCKET))
        except OSError as error:
            connection.close()
            if isinstance(error, ConnectionRefusedError):
                shutil.rmtree(folder, ignore_errors=True)
        else:
            connections.append(connection)
    return connections
