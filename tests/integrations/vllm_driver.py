"""One vLLM engine in a process of its own: `python vllm_driver.py job.json result.json`."""

import json
import sys
from pathlib import Path

import torch

# Only vLLM's AVX2 operators are installed. Wider CPUs would also send Qwen3-Next to a conv that is not replaced.
for question in ("_is_avx512_supported", "_is_avx512_bf16_supported", "_is_amx_tile_supported"):
    setattr(torch.cpu, question, lambda: False)


def main(job):
    from vllm import LLM, SamplingParams
    from vllm.v1.worker.worker_base import WorkerBase

    llm = LLM(**job["engine"])
    sampling = SamplingParams(temperature=0, **job["sampling"])
    if "questions" in job:
        outputs = llm.chat([[{"role": "user", "content": question}] for question in job["questions"]], sampling)
    else:
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in job["prompts"]], sampling)
    answers = [output.outputs[0] for output in outputs]
    return {
        "texts": [answer.text for answer in answers],
        "logprobs": [[[step[t].logprob for t in sorted(step)] for step in answer.logprobs or ()] for answer in answers],
        "counts": llm.collective_rpc("tilestep_counts")[0] if hasattr(WorkerBase, "tilestep_counts") else None,
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
