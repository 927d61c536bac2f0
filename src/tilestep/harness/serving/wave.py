"""One prompt for each request at once, all queued before the first step."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from tilestep.harness.serving.loads import Load, random_run
from tilestep.harness.serving.server import Server

# A paused vLLM does not say how many requests wait, so they are given time to arrive.
_SECONDS, _SECONDS_A_REQUEST, _SECONDS_A_TOKEN = 0.1, 2e-3, 5e-6


def send_wave(server: Server, load: Load, vocabulary: int, purpose: str) -> None:
    """Queue one prompt for each request while the server is paused, so that both sides take the same steps.

    If the prompts trickled in, the faster host would take more and smaller steps, and each step reads most experts.
    """
    draw = random.Random(load.seed(purpose))
    prompts = [random_run(draw, vocabulary, load.input_tokens) for _ in range(load.concurrency)]
    sampling = {"max_tokens": load.output_tokens, "temperature": 0, "ignore_eos": True}
    server.post("/pause?mode=keep&clear_cache=false", {})
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.post, "/v1/completions", {"model": server.model, "prompt": prompts, **sampling})
        try:
            time.sleep(_SECONDS + load.concurrency * (_SECONDS_A_REQUEST + load.input_tokens * _SECONDS_A_TOKEN))
        finally:
            server.post("/resume", {})
        answer.result()
