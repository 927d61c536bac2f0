"""`python keeper.py COMMAND...` runs a server, and ends all its processes as soon as this one's input is closed.

The system closes that pipe however the parent ends, so not even `kill -9` leaves a server holding the card.
This file is run as a script, and imports nothing of ours.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_GRACE_SECONDS = 15


def keep(command: list[str]) -> int:
    finished = threading.Event()
    for request in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(request, lambda *_: finished.set())
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def watch_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        finished.set()

    threading.Thread(target=watch_parent, daemon=True).start()
    while server.poll() is None and not finished.wait(0.1):
        pass
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)  # Its workers, which a crash leaves behind.
    status = server.wait()
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:]))
