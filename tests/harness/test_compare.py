import re

import pytest
import torch
from helpers import assert_same
from shell import tilestep

from tilestep import FileError
from tilestep.harness.compare import read_text
from tilestep.harness.layer_file import Layer
from tilestep.integrations.transformers import quantize_experts

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
tokenizers = pytest.importorskip("tokenizers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES.update(num_attention_heads=2, num_key_value_heads=2, bos_token_id=None, eos_token_id=None)


def tiny(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, initializer_range=0.1, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def granite(**options):
    return tiny("granitemoe", num_local_experts=4, num_experts_per_tok=2, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("granite")
    granite().save_pretrained(path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator(
        [read_text(None)], tokenizers.trainers.WordLevelTrainer(vocab_size=64, special_tokens=["?"])
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def compared(folder):
    layer = folder / "layer.safetensors.out"
    code, text = tilestep(
        "compare", folder, "--max-tokens", 100, "--new-tokens", 4, "--save-layer", layer, "--device", "cpu"
    )
    assert code == 0, text
    return text, layer


def test_compare_reports_both_models(compared):
    text, _ = compared
    stock, ours = map(float, re.search(r"perplexity on 99 tokens\s+(\S+)\s+(\S+)", text).groups())
    assert ours == pytest.approx(stock, rel=0.01)
    assert "2 layers replaced; they served 10 calls" in text


def test_a_saved_layer_is_whole_and_can_be_timed(compared):
    layer = Layer.read(compared[1])
    assert (layer.x.shape, layer.topk_ids.shape, layer.weights.quantized) == ((99, 32), (99, 2), True)
    code, text = tilestep("bench", "moe", "--layer", compared[1], "--quick", "--device", "cpu")
    assert code == 0 and "experts, 16 tokens" in text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, header: header.update(version="2"), "format version 2"),
        (lambda tensors, header: header.pop("format"), "not a tilestep-layer file"),
        (lambda tensors, header: tensors.pop("w2_scale"), "w2_scale is None"),
        (lambda tensors, header: tensors.pop("x"), "x must be a tensor"),
        (lambda tensors, header: tensors["topk_ids"].add_(4), "expert ids from 0 to 3"),
    ],
)
def test_a_damaged_layer_is_named(compared, tmp_path, damage, message):
    tensors = {name: tensor.clone() for name, tensor in safetensors.load_file(compared[1]).items()}
    header, path = {"format": "tilestep-layer", "version": "1"}, tmp_path / "damaged.safetensors"
    damage(tensors, header)
    safetensors.save_file(tensors, path, header)
    with pytest.raises(FileError, match=f"damaged.safetensors.*{message}"):
        Layer.read(path)


def test_a_cut_or_missing_layer_is_named(compared, tmp_path):
    (tmp_path / "cut").write_bytes(compared[1].read_bytes()[:-9])
    for name in ("cut", "missing", "."):
        with pytest.raises(FileError, match="as a safetensors file"):
            Layer.read(tmp_path / name)


def test_a_model_without_experts_is_refused(tmp_path):
    tiny("llama").config.save_pretrained(tmp_path)
    code, text = tilestep("compare", tmp_path)
    assert code == 2 and "no mixture-of-experts layers" in text


def test_experts_of_another_kind_are_declined_and_left_alone():
    model, tokens = granite(hidden_act="gelu"), torch.arange(9)[None]
    before, patch = model(tokens).logits, quantize_experts(model)
    assert set(patch.declined.values()) == {"its activation is not SiLU"} and not patch.replaced
    assert_same(model(tokens).logits, before)


def test_a_quantised_model_survives_a_cast():
    model, tokens = granite(), torch.arange(9)[None]
    before, patch = model(tokens).logits, quantize_experts(model)
    torch.testing.assert_close(model.half()(tokens).logits.float(), before, rtol=0, atol=0.02)
    assert all(experts.weights.w2_scale.dtype == torch.float32 for experts in patch.replaced.values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "text").write_bytes(f"café{ending}tide".encode(encoding))
    assert read_text(tmp_path / "text") == "café\ntide"


@pytest.mark.parametrize(
    ("data", "message"),
    [("café".encode("latin-1"), "not UTF-8"), ("ab".encode("utf-16-le"), "NUL"), (b" \n", "no text")],
)
def test_text_that_would_be_misread_is_refused(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(FileError, match=message):
        read_text(tmp_path / "text")
