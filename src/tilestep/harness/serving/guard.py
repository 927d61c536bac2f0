"""The ASGI middleware that keeps other users of the machine out of a server that `serve-bench` has started.

vLLM's development routes run methods of its workers, and its own `--api-key` does not cover them.
"""

import hmac
import os
from typing import Any

HEADER, VARIABLE = "x-serve-bench-secret", "SERVE_BENCH_SECRET"
# `vllm bench serve` asks for these with no header of ours. Neither changes anything.
_OPEN_PATHS = ("/health", "/metrics")


class Guard:
    """Refuses every request that lacks the run's secret."""

    def __init__(self, app: Any) -> None:
        self._app, self._secret = app, os.environ[VARIABLE].encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(HEADER.encode(), b"")
        if scope["type"] == "lifespan" or scope["path"] in _OPEN_PATHS or hmac.compare_digest(given, self._secret):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 403, "headers": []})
            await send({"type": "http.response.body", "body": b"This server belongs to a run of serve-bench."})
        else:
            await send({"type": "websocket.close"})
