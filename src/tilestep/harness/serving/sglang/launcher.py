"""`python -P launcher.py ARGUMENTS...` is `sglang serve`, behind our guard and with the probe in its schedulers.

This file is run as a script, so Python also runs its top level in each process that SGLang spawns.
"""

import sys

from sglang.cli.main import main
from sglang.srt.entrypoints import http_server

from tilestep.harness.serving.guard import Guard
from tilestep.harness.serving.sglang import probe

probe.install()

if __name__ == "__main__":
    http_server.app.add_middleware(Guard)
    http_server._freeze_gc_after_server_warmup = lambda _: (
        None
    )  # It has no secret, so `SglangServer` asks in its place.
    sys.argv.insert(1, "serve")
    main()
