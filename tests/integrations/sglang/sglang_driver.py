"""`python sglang_driver.py JOB RESULT` runs one SGLang engine through a job's prompts and their sequels."""

import json
import sys
from pathlib import Path

import sglang

from tilestep.integrations.common.counts_socket import read_published


def answer(engine, prompts, new_tokens):
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    outputs = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True, top_logprobs_num=20)
    return [
        {
            "prompt": prompt,
            "tokens": [token for _, token, _ in about["output_token_logprobs"]],
            "steps": [[(token, value) for value, token, _ in step] for step in about["output_top_logprobs"]],
            "cached": about["cached_tokens"],
        }
        for prompt, about in zip(prompts, (output["meta_info"] for output in outputs), strict=True)
    ]


def run(job):
    engine = sglang.Engine(**job["flags"])
    try:
        first = answer(engine, job["prompts"], job["new_tokens"])
        # These find the states that prefills have left in the radix cache, and then those that decode steps have.
        branches = answer(engine, [[*each["prompt"], 5, 6, 7] for each in first], job["new_tokens"])
        turns = answer(engine, [[*each["prompt"], *each["tokens"], 8] for each in first], job["new_tokens"])
        counts = [worker["counts"] for worker in read_published()]
        return {"first": first, "branches": branches, "turns": turns, "counts": counts}
    finally:
        engine.shutdown()


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(run(json.loads(Path(sys.argv[1]).read_text()))))
