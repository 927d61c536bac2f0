"""Generate with a model's experts spread over the ranks, each rank serving a prompt of its own.

    TILESTEP_FUSED_MC2=2 torchrun --nproc-per-node 2 examples/expert_parallel.py

A rank takes a GPU if there is one for each, and otherwise the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
import transformers

from tilestep.integrations.transformers import patch

PROMPTS = ["The sea has tides because", "To make bread, first", "The capital of France is", "A prime number is"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="name or folder")
    parser.add_argument("--keep-float", nargs="+", default=[], metavar="LAYER", help="such as model.layers.0")
    parser.add_argument("--new-tokens", type=int, default=24)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype="auto", use_safetensors=True, trust_remote_code=False
    )
    # Loading imports parts of torch that keep the default group for good, if there is one by then.
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank = dist.get_rank()
    # Patching before the move means that a GPU never holds the other ranks' experts, or the float ones.
    handle = patch(model, quantize="w8a8", group=dist.group.WORLD, keep_float=arguments.keep_float)
    model.to(device)

    inputs = tokenizer(PROMPTS[rank % len(PROMPTS)], return_tensors="pt", return_token_type_ids=False).to(device)
    # With synced_gpus, a rank that has finished goes on serving its experts to those that have not.
    tokens = model.generate(**inputs, max_new_tokens=arguments.new_tokens, do_sample=False, synced_gpus=True)

    texts = [""] * dist.get_world_size()
    dist.all_gather_object(texts, tokenizer.decode(tokens[0], skip_special_tokens=True))
    if rank == 0:
        for index, text in enumerate(texts):
            print(f"rank {index}: {text!r}")
        for layer, methods in handle.methods.items():
            print(f"{layer}: " + ", ".join(f"{calls} calls on {method.name}" for method, calls in methods.items()))
    if not on_gpus:  # On torch 2.7, ending a gloo group can hang unless a last barrier is still held.
        barrier = dist.barrier(async_op=True)
        barrier.wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
