"""What the log-probability tests share: a model whose layers all matter, prompts, and the distance from fp32."""

import sys

import torch
import transformers

sys.modules["fla"] = None  # The reference must be plain PyTorch, and transformers would take these kernels.

LIMIT = 1.25  # Times stock's own distance from transformers.
VOCABULARY, HIDDEN, NEW_TOKENS = 512, 512, 24
SAMPLING = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 20, "detokenize": False}


def auto_class(config):
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


@torch.no_grad()
def random_model(config, seed=0):
    torch.manual_seed(seed)
    model = auto_class(config).from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # Slow decays, or a lost state would not show.
            weight.uniform_(0.005, 0.05).log_()
        elif weight.dim() > 1:
            gain = (
                3 if name.endswith(("mlp.gate.weight", "router.weight")) else 1
            )  # A sharp router makes near ties harmless.
            weight.normal_(0, 1 if "embed" in name else gain / weight.shape[-1] ** 0.5)
    return model.to(torch.bfloat16)


def in_fp32(folder, device):
    options = {"dtype": torch.float32, "experts_implementation": "eager", "use_kernels": False}
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options).to(device)


def waves():
    """More prompts than rows, so prefills share steps with decodes. The second wave extends the first one's prompts."""
    random = torch.Generator().manual_seed(1)

    def tokens(count):
        return torch.randint(VOCABULARY, (count,), generator=random).tolist()

    first = [tokens(length) for length in (900, 1, 2, 37, 700, 64, 5, 130, 385, 3, 250, 17)]
    return [first, [prompt + tokens(7 * index + 1) for index, prompt in enumerate(first)]]


@torch.no_grad()
@torch.backends.cudnn.flags(enabled=False)  # Its convs may use TF32.
def distance(model, prompts, answers):
    """The mean error of the log probabilities at each generated token, given what the engine itself had generated."""
    errors = []
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer["tokens"]) == len(answer["steps"]) == NEW_TOKENS
        text = torch.tensor([prompt + answer["tokens"][:-1]], device=model.device)
        want = model(text, use_cache=False).logits[0, -NEW_TOKENS:].log_softmax(1).tolist()
        errors += [
            abs(got - row[token]) for row, step in zip(want, answer["steps"], strict=True) for token, got in step
        ]
    return sum(errors) / len(errors)
