"""One vLLM engine in a process of its own: `python driver.py job.json result.json`."""

import fcntl
import json
import os
import sys
import time
from functools import partial
from pathlib import Path


def generate(llm, prompts, sampling, lose=None):
    """`lose` is 0 or 1: as each request's prefill ends, its conv states or its recurrent states are zeroed."""
    engine, finished, robbed = llm.llm_engine, {}, set()
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
    while engine.has_unfinished_requests():
        finished.update((int(output.request_id), output) for output in engine.step() if output.finished)
        if lose is not None:
            scheduler = engine.engine_core.engine_core.scheduler
            layers = engine.vllm_config.compilation_config.static_forward_context
            for request in scheduler.running:
                if request.num_output_tokens and request.request_id not in robbed:
                    robbed.add(request.request_id)
                    blocks = scheduler.kv_cache_manager.get_block_ids(request.request_id)
                    for group, lines in zip(scheduler.kv_cache_config.kv_cache_groups, blocks, strict=True):
                        for name in [name for name in group.layer_names if "linear_attn" in name]:
                            layers[name].kv_cache[lose][lines] = 0
    return [finished[index] for index in range(len(prompts))]


def answer_waves(llm, waves, sampling, lose=None):
    return [describe(output) for wave in waves for output in generate(llm, wave, sampling, lose)]


def answer_arrivals(llm, requests, params):
    """Each request has a prompt, sampling settings of its own, and the step before which it arrives."""
    engine, finished, step = llm.llm_engine, {}, 0
    while len(finished) < len(requests):
        for index, request in enumerate(requests):
            if request["arrives"] == step:
                engine.add_request(str(index), {"prompt_token_ids": request["prompt"]}, params(**request["sampling"]))
        if engine.has_unfinished_requests():
            finished.update((int(output.request_id), output) for output in engine.step() if output.finished)
        step += 1
    return [describe(finished[index]) for index in range(len(requests))]


def with_grammar(params, structured, regex=None, **settings):
    return params(**settings, structured_outputs=regex and structured(regex=regex))


def change(llm, card, sleep=None, weights=None):
    """Sleep at this level, load these weights, or both, in the order that a trainer does."""
    if sleep:
        # vLLM asserts that the whole card has more free memory after a sleep, so the other engines must be still.
        fcntl.flock(card, fcntl.LOCK_EX)
        llm.sleep(sleep)
        llm.wake_up(["weights"])
    if weights:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": weights})
    if sleep:
        assert llm.wake_up(["kv_cache"])
    assert llm.reset_prefix_cache()


def describe(output):
    (answer,) = output.outputs
    steps = [sorted((token, entry.logprob) for token, entry in step.items()) for step in answer.logprobs or ()]
    return {"text": answer.text, "tokens": list(answer.token_ids), "steps": steps, "cached": output.num_cached_tokens}


def wait_for_the_other_rank(folder):
    """A data-parallel engine that has finished must go on serving its experts."""
    (folder / f"finished-{os.environ['VLLM_DP_RANK']}").touch()
    deadline = time.monotonic() + 900
    while len(list(folder.glob("finished-*"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.2)


def main(job, card):
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.utils import jit_monitor
    from vllm.v1.worker.worker_base import WorkerBase

    llm = LLM(**job["engine"], disable_log_stats=False)
    jit_monitor.activate()  # vLLM leaves it off when its own slow warm-up is.
    sampling, result = SamplingParams(temperature=0, **job["sampling"]), {}
    params = partial(with_grammar, SamplingParams, StructuredOutputsParams)
    if "questions" in job:
        outputs = llm.chat([[{"role": "user", "content": question}] for question in job["questions"]], sampling)
        result["answers"] = list(map(describe, outputs))
    elif "requests" in job:
        result["answers"] = answer_arrivals(llm, job["requests"], params)
    else:
        result["answers"] = answer_waves(llm, job["waves"], sampling)
    result["metrics"] = {m.name: getattr(m, "values", None) or getattr(m, "value", None) for m in llm.get_metrics()}
    for name, stage in job.get("stages", {}).items():
        change(llm, card, stage.get("sleep"), stage.get("weights"))
        if "call" in stage:
            llm.collective_rpc(stage["call"])
        if "requests" in stage:
            result[name] = answer_arrivals(llm, stage["requests"], params)
        else:
            result[name] = answer_waves(llm, stage["waves"], sampling, stage.get("lose"))
    result["counts"] = llm.collective_rpc("tilestep_counts")[0] if hasattr(WorkerBase, "tilestep_counts") else None
    if "outlives" in job:
        wait_for_the_other_rank(Path(job["outlives"]))
    return result


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    with Path(job.get("card", sys.argv[1])).open("a") as card:  # Engines that share a card name one file.
        fcntl.flock(card, fcntl.LOCK_SH)
        Path(sys.argv[2]).write_text(json.dumps(main(job, card)))
