"""`python keeper.py COMMAND...` runs a server, and ends all its processes as soon as this one's input is closed.

The system closes that pipe however the parent ends, so not even `kill -9` leaves a server holding the card.
The server's output passes through here. SERVE_BENCH_HIDE is a JSON list of a mark, and the secrets that it replaces.
This file is run as a script, and imports nothing of ours.
"""

import json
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
    mark, *secrets = map(os.fsencode, json.loads(os.environ.pop("SERVE_BENCH_HIDE")))
    server = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )

    def copy_output() -> None:
        for line in server.stdout or ():
            for secret in secrets:
                line = line.replace(secret, mark)
            with suppress(OSError):  # With a full disk, the server must not block on its output.
                os.write(sys.stdout.fileno(), line)

    def watch_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        finished.set()

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    threading.Thread(target=watch_parent, daemon=True).start()
    while server.poll() is None and not finished.wait(0.1):
        pass
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)  # Its workers, which a crash leaves behind.
    status = server.wait()
    copier.join(_GRACE_SECONDS)
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:]))
