"""Random transformers models that take milliseconds to make and to run."""

import sys

import pytest
import torch

from tilestep.harness.compare.text_file import read_text

# transformers would take these kernels on a GPU, and they round to TF32. The tests need its plain PyTorch.
sys.modules.setdefault("fla", None)
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

VOCABULARY = 64
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
_SIZES.update(pad_token_id=0, bos_token_id=None, eos_token_id=None)
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
_LOCAL_EXPERTS = {**_ATTENTION, "num_local_experts": 4, "num_experts_per_tok": 2}
_EXPERTS = {**_ATTENTION, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LINEAR = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
_LINEAR.update(linear_num_key_heads=1, linear_num_value_heads=2, shared_expert_intermediate_size=8, head_dim=16)
FAMILIES = {
    "qwen3_next": {**_EXPERTS, **_LINEAR, "layer_types": ["linear_attention", "full_attention"]},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "lfm2": {**_ATTENTION, "full_attn_idxs": [1], "conv_bias": True},
    "granitemoe": _LOCAL_EXPERTS,
    "mixtral": _LOCAL_EXPERTS,
    "qwen3_moe": _EXPERTS,
    "qwen3_5_moe_text": {**_EXPERTS, **_LINEAR, "layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_text": {**_ATTENTION, **_LINEAR, "layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v3": {
        **_ATTENTION, "n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2,
        "moe_intermediate_size": 24, "n_shared_experts": 2, "first_k_dense_replace": 0, "q_lora_rank": 8,
        "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8,
    },
    "gpt_oss": {**_LOCAL_EXPERTS, "head_dim": 16},
    "nemotron_h": {
        **_ATTENTION, "head_dim": 16, "layers_block_type": ["attention", "moe", "moe"], "num_hidden_layers": 3,
        "n_routed_experts": 4, "moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 8,
    },
    "llama4_text": {**_LOCAL_EXPERTS, "head_dim": 16, "intermediate_size_mlp": 16},
    "llama": _ATTENTION,
}  # fmt: skip


def tiny(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**_SIZES, **FAMILIES[kind], **options})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):  # Fresh filters are faint, and their biases are zero.
            for parameter in module.parameters():
                torch.nn.init.normal_(parameter, std=0.5)
        for name in ("gate_up_proj_bias", "down_proj_bias", "e_score_correction_bias"):
            if getattr(module, name, None) is not None:
                torch.nn.init.normal_(getattr(module, name), std=0.1)
    return model


def saved(model, folder):
    """A folder that `from_pretrained` reads, with a tokenizer."""
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(vocab_size=VOCABULARY, special_tokens=["?"])
    words.train_from_iterator([read_text(None)], trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def prompts(*lengths, seed=0):
    """Tokens padded on the left with 0, which no prompt holds."""
    tokens = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    return tokens * (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None])


def logits(model, tokens=None, **options):
    tokens = prompts(7, 2, 5) if tokens is None else tokens
    with torch.no_grad():
        return model(tokens.to(model.device), use_cache=False, **options).logits


def relative_error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def structure(model):
    """All that a patch may change."""
    modules = [(type(module), sorted(vars(module))) for module in model.modules()]
    return modules, {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}


def generated_logits(model, tokens, steps=4, **options):
    """[steps, batch, vocabulary], from greedy generation with a cache."""
    tokens = tokens.to(model.device)
    options.update(max_new_tokens=steps, do_sample=False, output_logits=True, return_dict_in_generate=True)
    return torch.stack(model.generate(tokens, attention_mask=(tokens != 0).long(), **options).logits)
