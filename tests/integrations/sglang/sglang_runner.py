"""One of SGLang's model runners in this process, on a CPU. A process can have only one, so each test is forked."""

import json
import os
import sys
from array import array
from importlib import import_module

import pytest
import torch
from sglang_models import FLAGS, NO_CARD, ON_GPU, environment
from shell import tilestep

if ON_GPU:
    pytest.skip("these stand in for a GPU; run them with CUDA_VISIBLE_DEVICES=''", allow_module_level=True)
sys.path.append(NO_CARD)
os.environ["SGLANG_MAMBA_CONV_DTYPE"] = "float16"
torch.set_num_threads(1)  # A pool of threads would not survive a fork.
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # In a child, transformers' loading threads race to renew torch's pool.

from sglang.benchmark import model_batch  # noqa: E402
from sglang.srt.model_executor.forward_batch_info import ForwardBatch  # noqa: E402
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402
from sglang.srt.server_args import PortArgs, ServerArgs  # noqa: E402

from tilestep.integrations.common.summary import shares_of  # noqa: E402
from tilestep.integrations.sglang import counts, scope, symbols  # noqa: E402

# Imported once here, and not in each child.
import_module("sglang.srt.models.registry")
symbols.TABLE.mismatches({"moe", "gdn", "layer"}, set(), late=True)


def load(model, scratch, parts="all", backend="torch", **flags):
    """Start as a scheduler does, with the plugins first."""
    os.environ.update(environment(scratch), TILESTEP_SGLANG=parts, TILESTEP_SGLANG_BACKEND=backend)
    load_plugins()
    arguments = ServerArgs(model_path=str(model), **{**FLAGS, "disable_radix_cache": True, **flags})
    arguments.resolve_once()
    model_batch.publish(arguments, role="scheduler", ranks=model_batch.SpawnRanks(world_rank=0, gpu_id=0))
    model_batch._init_process_global_configs()
    model_batch.get_tokenizer = lambda *_, **__: None
    return model_batch.load_model(arguments, PortArgs.init_new(arguments), 0, 0)[0].torch_runner


def assert_explained(model, flags, card="H100"):
    """`tilestep explain` gives the counts and the reasons that the plugin has given for the loaded model."""
    words = [f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in flags.items()]
    status, printed = tilestep("explain", str(model), "--engine=sglang", "--card", card, "--json", "--", *words)
    assert status == 0, printed
    assert json.loads(printed)["parts"] == shares_of(counts(), scope.read_settings().parts)


def layers_of(runner):
    return [module for module in runner.model.modules() if hasattr(module, "post_attention_layernorm")]


def log_probabilities(runner, prompts, next_tokens):
    """[2, prompts, vocabulary], from a prefill and from a decode step of the given tokens."""
    sampling = model_batch.SamplingParams(temperature=0, max_new_tokens=4)
    requests = [model_batch.Req(number, "", array("q", prompt), sampling) for number, prompt in enumerate(prompts)]
    for request in requests:
        request.full_untruncated_fill_ids, request.extend_end = request.origin_input_ids, len(request.origin_input_ids)
        request.logprob_start_len = -1
    _, first, batch = model_batch.extend(requests, runner)
    first = first.clone()
    _, second = model_batch.decode(torch.tensor(next_tokens), batch, runner)
    return torch.stack((first, second)).float().log_softmax(-1)


def batch_of(mode, rows, tokens, **fields):
    """A step of the requests in these rows of SGLang's table."""
    lengths = torch.full((len(rows),), 9)
    ids = torch.zeros(tokens, dtype=torch.int64)
    return ForwardBatch(mode, len(rows), ids, torch.tensor(rows), lengths, ids, 9 * len(rows), **fields)


def running(runner):
    return forward_context(ForwardContext(attn_backend=runner.attn_backend))


def served(entry):
    return counts().get(entry, {}).get("served", 0)


def reasons(entry):
    return counts().get(entry, {}).get("reasons", {})
