"""Compile vLLM's block-FP8 matmuls on every core, so that a first server on a Hopper card starts minutes sooner.

vLLM compiles them one after another as it captures its graphs, with nvcc, and keeps them in caches on disk.
"""

import argparse
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor

# Qwen3.5-35B-A3B's projections and its shared expert's two matrices, as outputs x inputs.
SHAPES = ("12288x2048", "9216x2048", "2048x4096", "1024x2048", "2048x512")
FEW_TOKENS = 32  # Below this, vLLM takes FlashInfer's kernel in place of DeepGEMM's.
SMALL = (1, 2, 3, 4, 5, 6, 8, 12, 16, 20, 24, 28)
LARGE = (*range(FEW_TOKENS, 256, 8), *range(256, 1024, 64), *range(1024, 8193, 256))


def multiply(shape: str, tokens: int) -> None:
    import torch
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
    from vllm.utils.deep_gemm import fp8_gemm_nt, is_deep_gemm_e8m0_used
    from vllm.utils.flashinfer import flashinfer_fp8_blockscale_gemm

    outputs, inputs = map(int, shape.split("x"))
    x = torch.ones(tokens, inputs, dtype=torch.bfloat16, device="cuda")
    weight = torch.ones(outputs, inputs, device="cuda").to(torch.float8_e4m3fn)
    scale = torch.ones(outputs // 128, inputs // 128, device="cuda")
    if tokens < FEW_TOKENS:
        flashinfer_fp8_blockscale_gemm(input=x, weight=weight, weight_scale=scale, out_dtype=x.dtype)
    else:
        quantised = per_token_group_quant_fp8(x, 128, column_major_scales=True, use_ue8m0=is_deep_gemm_e8m0_used())
        fp8_gemm_nt(quantised, (weight, scale), x.new_empty(tokens, outputs))
    torch.cuda.synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="each as OUTPUTSxINPUTS")
    parser.add_argument("--processes", type=int, default=min(16, len(os.sched_getaffinity(0))))
    parser.add_argument("--tokens", type=int, nargs="+", default=(*SMALL, *LARGE), help="the sizes of the steps")
    options = parser.parse_args()
    every = [(shape, tokens) for shape in options.shapes for tokens in options.tokens]
    small, large = ([job for job in every if (job[1] < FEW_TOKENS) == is_small] for is_small in (True, False))
    # Neighbouring sizes share a kernel, and should not compile it at the same time.
    for jobs in (small, large):
        random.Random(0).shuffle(jobs)
    # The first small job builds FlashInfer's library, for which the others would only wait.
    jobs = [*small[:1], *large, *small[1:]]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(multiply, *zip(*jobs, strict=True)))
    print(f"ran {len(jobs)} matmuls")


if __name__ == "__main__":
    main()
