"""`python -P launcher.py ARGUMENTS...` is the `vllm` command, with torch's stores listening on loopback alone.

A `TCPStore` listens on every interface, whatever host it is given, and asks for no secret. vLLM opens some under data
parallelism. This file is run as a script, so Python also runs its top level in each process that vLLM spawns.
"""

import importlib
import socket
import sys
from contextlib import suppress
from typing import Any

importlib.import_module("vllm")  # It sets variables that torch reads when it is imported.
_Store: Any = importlib.import_module("torch.distributed").TCPStore


class LoopbackStore(_Store):  # type: ignore[misc]
    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *more: Any,
        **options: Any,
    ) -> None:
        if is_master and options.get("master_listen_fd") is None:
            listener = None
            # Stores of several tenants share the first one's socket, so for the later ones the port is taken.
            with suppress(*[OSError] * options.get("multi_tenant", False)):
                listener = socket.create_server(("127.0.0.1", port))
            if listener is not None:
                port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        super().__init__(host_name, port, world_size, is_master, *more, **options)


for _module in list(sys.modules.values()):
    if getattr(_module, "__dict__", {}).get("TCPStore") is _Store:
        vars(_module)["TCPStore"] = LoopbackStore

if __name__ == "__main__":
    importlib.import_module("vllm.entrypoints.cli.main").main()
