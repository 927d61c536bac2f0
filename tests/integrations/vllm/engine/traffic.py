"""Random streamed requests to a server, some of which hang up early."""

import json
import math
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from reference import VOCABULARY

from tilestep.harness.serving.loads import random_tokens
from tilestep.harness.serving.server import HOST

FINISHED, CANCELLED = "finished", "cancelled"
LONGEST_PROMPT, LONGEST_ANSWER = 700, 64
_OPENING = random_tokens(random.Random(0), VOCABULARY, LONGEST_PROMPT)


def draw_request(draw, logprobs):
    """A body, and the tokens after which to hang up. A third of the prompts are tiny, and a third share an opening."""
    kind, length = draw.randrange(3), draw.randint(1, LONGEST_PROMPT)
    prompt = (
        _OPENING[:length] if kind == 0 else random_tokens(draw, VOCABULARY, length if kind == 1 else length % 32 + 1)
    )
    cancels = draw.random() < 0.25
    body = {
        "prompt": prompt,
        # A request that is to be cancelled is too long to have ended by then.
        "max_tokens": 4 * LONGEST_ANSWER if cancels else draw.randint(1, LONGEST_ANSWER),
        "temperature": draw.choice((0, 1)),
        "ignore_eos": True,
        "logprobs": logprobs,
        "return_token_ids": True,
        "stream": True,
    }
    return body, draw.randint(1, 16) if cancels else None


def send(server, body, cancel_after):
    """FINISHED, CANCELLED, or what went wrong."""
    with closing(HTTPConnection(HOST, server.port, timeout=300)) as connection:
        data = json.dumps({**body, "model": server.model})
        connection.request("POST", "/v1/completions", data, {"Content-Type": "application/json", **server.headers})
        with connection.getresponse() as response:
            if response.status != 200:
                return f"status {response.status}: {response.read(400)}"
            tokens, reason = 0, None
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    return str(event["error"])
                (choice,) = event["choices"]
                values, reason = (
                    choice["logprobs"]["token_logprobs"] if body["logprobs"] else (),
                    choice["finish_reason"],
                )
                if not all(map(math.isfinite, values)):
                    return "a log probability is not finite"
                tokens += len(choice["token_ids"])
                if cancel_after and tokens >= cancel_after and reason is None:
                    return CANCELLED
    whole = (tokens, reason) == (body["max_tokens"], "length")
    return FINISHED if whole else f"{tokens} of {body['max_tokens']} tokens came, and the reason was {reason}"


def run_traffic(server, clients, seconds, requests, seed, logprobs=1):
    """How many requests had each outcome. A client sends one after another, and stops at its first failure."""
    end = time.monotonic() + seconds

    def client(number):
        draw, outcomes = random.Random(f"{seed} {number}"), Counter()
        while (time.monotonic() < end or outcomes.total() < requests / clients) and outcomes.keys() <= {
            FINISHED,
            CANCELLED,
        }:
            try:
                outcomes[send(server, *draw_request(draw, logprobs))] += 1
            except (OSError, HTTPException) as error:
                outcomes[repr(error)] += 1
        return outcomes

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(client, range(clients)), Counter())
