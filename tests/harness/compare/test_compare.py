import json
import re
import shutil

import pytest
import torch
from helpers import assert_same
from shell import tilestep
from tiny_models import saved, tiny

from tilestep import ExpertWeights, FileError, fused_moe
from tilestep.formats import FORMATS
from tilestep.harness.compare.text_file import read_text
from tilestep.harness.families.moe.layer_file import Layer
from tilestep.integrations.transformers import patch

safetensors = pytest.importorskip("safetensors.torch")
safe_open = pytest.importorskip("safetensors").safe_open


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tiny("granitemoe"), tmp_path_factory.mktemp("granite"))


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
    assert "moe: 2 layers replaced; they served 10 calls" in text


def test_a_saved_layer_is_whole_and_can_be_timed(compared):
    layer = Layer.read(compared[1])
    assert (layer.x.shape, layer.topk_ids.shape, layer.weights.quantized) == ((99, 32), (99, 2), True)
    code, text = tilestep("bench", "moe", "--layer", compared[1], "--quick", "--device", "cpu")
    assert code == 0 and "experts, 16 tokens" in text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, header: header.update(version="3"), "format version 3"),
        (lambda tensors, header: header.pop("activation"), 'no "activation"'),
        (lambda tensors, header: header.update(activation="tanh"), "activation is 'tanh'"),
        (lambda tensors, header: header.update(gated="yes"), '"gated" is .yes.'),
        (lambda tensors, header: header.update(weight_format="int3"), '"weight_format" is .int3.'),
        (lambda tensors, header: header.update(weight_format="fp8_block 0 0"), "expected two sides"),
        (lambda tensors, header: header.update(weight_format="fp8"), "w13"),
        (lambda tensors, header: header.update(weight_format="float"), "w13_scale, which its header does not call"),
        (lambda tensors, header: (header.update(version="1"), tensors.pop("w2_scale")), "w2_scale is None"),
        (lambda tensors, header: header.pop("format"), "not a tilestep-layer file"),
        (lambda tensors, header: tensors.pop("w2_scale"), "no tensor w2_scale"),
        (lambda tensors, header: tensors.pop("x"), "no tensor x"),
        (lambda tensors, header: tensors["x"][5].fill_(torch.nan), "x holds NaN"),
        (lambda tensors, header: tensors["w2_scale"].fill_(torch.inf), "w2_scale holds NaN or infinity"),
        (lambda tensors, header: tensors["topk_ids"].add_(4), "expert ids from 0 to 3"),
    ],
)
def test_a_damaged_layer_is_named(compared, tmp_path, damage, message):
    tensors = {name: tensor.clone() for name, tensor in safetensors.load_file(compared[1]).items()}
    with safe_open(compared[1], "pt") as file:
        header, path = file.metadata(), tmp_path / "damaged.safetensors"
    damage(tensors, header)
    safetensors.save_file(tensors, path, header)
    with pytest.raises(FileError, match=f"damaged.safetensors.*{message}"):
        Layer.read(path)


@pytest.mark.parametrize(("kind", "format"), [*(("gpt_oss", format) for format in FORMATS), ("nemotron_h", "int4")])
def test_a_saved_layer_of_any_format_computes_what_the_model_did(tmp_path, kind, format):
    model, path = tiny(kind), tmp_path / "layer.out"
    options = ["--format", format, "--max-tokens", 9, "--new-tokens", 2, "--device", "cpu"]
    code, text = tilestep("compare", saved(model, tmp_path), "--save-layer", path, *options)
    assert code == 0 and f"tilestep ({format})" in text, text
    layer, handle = Layer.read(path), patch(model, format)
    case = layer.cases(quick=True)[0]
    options = {"activation": case.activation, "swiglu_limit": case.swiglu_limit}
    got = fused_moe(layer.x, case.weights(layer.x.device), layer.topk_ids, layer.topk_weights, **options)
    with torch.no_grad():
        assert_same(got, model.get_submodule([*handle.replaced][1])(layer.x, layer.topk_ids, layer.topk_weights))
    if format == "int4":
        code, text = tilestep("bench", "moe", "--layer", path, "--quick", "--device", "cpu")
        assert code == 0, text


def test_bf16_leaves_the_experts_unquantised(tmp_path):
    options = ["--format", "bf16", "--max-tokens", 9, "--new-tokens", 2, "--device", "cpu"]
    code, text = tilestep("compare", saved(tiny("gpt_oss"), tmp_path), *options)
    assert code == 0 and "tilestep (float)" in text, text


def test_an_unknown_format_is_refused_before_the_model_is_loaded():
    code, text = tilestep("compare", "no-such-folder/", "--format", "int3")
    assert code == 2 and "--format is 'int3'; expected one of" in text


def test_a_cut_or_missing_layer_is_named(compared, tmp_path):
    (tmp_path / "cut").write_bytes(compared[1].read_bytes()[:-9])
    for name in ("cut", "missing", "."):
        with pytest.raises(FileError, match="as a safetensors file"):
            Layer.read(tmp_path / name)


def test_a_model_without_experts_is_refused(tmp_path):
    tiny("llama").config.save_pretrained(tmp_path)
    code, text = tilestep("compare", tmp_path)
    assert code == 2 and "no mixture-of-experts layers" in text


def test_a_model_with_experts_of_another_kind_is_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tiny("granitemoe", hidden_act="relu").save_pretrained(tmp_path)
    code, text = tilestep("compare", tmp_path)
    assert code == 2 and "its activation is none of ours" in text


def test_a_device_without_room_for_both_copies_quantises_on_the_host(folder, monkeypatch):
    quantize, attempts = ExpertWeights._converted, []

    def full_at_first(*banks):
        attempts.append(banks)
        if len(attempts) == 2:
            raise torch.OutOfMemoryError
        return quantize(*banks)

    monkeypatch.setattr(ExpertWeights, "_converted", full_at_first)
    code, text = tilestep("compare", folder, "--max-tokens", 9, "--new-tokens", 2, "--device", "cpu")
    assert code == 0 and "moe: 2 layers replaced" in text and len(attempts) == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "text").write_bytes(f"café{ending}tide".encode(encoding))
    assert read_text(tmp_path / "text") == "café\ntide"


@pytest.mark.parametrize("text", ["cafe\u0301", "café\n", "café\r\n \r\n"])
def test_what_an_editor_hides_is_not_scored(tmp_path, text):
    (tmp_path / "text").write_bytes(text.encode())
    assert read_text(tmp_path / "text") == "café"


@pytest.mark.parametrize(
    ("data", "message"),
    [("café".encode("latin-1"), "not UTF-8"), (b"ab\0c", "NUL"), (b" \n", "no text")],
)
def test_text_that_would_be_misread_is_refused(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(FileError, match=message):
        read_text(tmp_path / "text")


@pytest.fixture
def copy(folder, tmp_path, monkeypatch):
    """A model's folder, which is the current one."""
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def edit(path, **changes):
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **changes}))


def briefly(model):
    return tilestep("compare", model, "--max-tokens", 9, "--new-tokens", 2, "--device", "cpu")


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {}, "no model.safetensors"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "only safetensors"),
        (
            "model.safetensors.index.json",
            {"metadata": {}, "weight_map": {"a": "adapter_model.bin"}},
            "only safetensors",
        ),
        ("adapter_config.json", {}, "merge the adapter"),
    ],
)
def test_pickled_weights_are_never_read(copy, monkeypatch, file, changes, message):
    torch.save(safetensors.load_file("model.safetensors"), "adapter_model.bin")
    (copy / "model.safetensors").rename("elsewhere")
    edit(copy / file, **changes)
    monkeypatch.setattr(torch, "load", lambda *arguments, **options: pytest.fail("unpickled"))
    code, text = briefly(copy)
    assert code == 2 and message in text


def test_shards_are_read_and_a_cut_one_is_named(copy):
    (copy / "model.safetensors").unlink()
    tiny("granitemoe").save_pretrained(copy, max_shard_size="50KB")
    assert briefly(copy)[0] == 0
    shard = sorted(copy.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    code, text = briefly(copy)
    assert code == 2 and f"cannot read {shard.name}" in text


@pytest.mark.parametrize(
    ("changes", "exit_code", "message"),
    [
        ({"num_hidden_layers": 3}, 2, "weights lack model.layers.2"),
        ({"intermediate_size": 32}, 2, "disagree on the shape of model.layers.0"),
        ({"num_hidden_layers": 1}, 0, "no place for them: model.layers.1"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(copy, changes, exit_code, message):
    edit(copy / "config.json", **changes)
    code, text = briefly(copy)
    assert code == exit_code and message in text


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_model_file_that_transformers_cannot_parse_is_named(copy, file):
    whole = (copy / file).read_text()
    for data in (whole[:-9].encode(), whole.encode("utf-8-sig"), whole.encode("utf-16")):
        (copy / file).write_bytes(data)
        code, text = briefly(copy)
        assert code == 2 and f"needs {file} to be valid JSON, in UTF-8" in text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer files are missing"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% for"), "chat template fails"),
        (lambda folder: tiny("granitemoe", vocab_size=4).save_pretrained(folder), "but it has only 4"),
    ],
)
def test_a_model_with_a_missing_or_foreign_part_gets_a_message(copy, damage, message):
    damage(copy)
    code, text = briefly(copy)
    assert code == 2 and message in text


def test_nan_in_both_models_is_a_failure_and_no_agreement(copy):
    tensors = safetensors.load_file("model.safetensors")
    tensors["model.norm.weight"] = torch.full_like(tensors["model.norm.weight"], torch.nan)
    safetensors.save_file(tensors, "spoilt", {"format": "pt"})
    (copy / "spoilt").replace("model.safetensors")
    code, text = briefly(copy)
    assert code == 2 and "the stock model gives NaN log probabilities" in text and "agreement" not in text


@pytest.mark.parametrize(("tokens", "when"), [(8, "for the text"), (1, "as it generates")])
def test_nan_from_our_experts_is_a_failure(folder, monkeypatch, tokens, when):
    def spoilt(x, *arguments, **options):
        return fused_moe(x, *arguments, **options) * (torch.nan if len(x) == tokens else 1)

    monkeypatch.setattr("tilestep.integrations.transformers.experts.layer.fused_moe", spoilt)
    code, text = briefly(folder)
    assert code == 2 and f"int8 experts gives NaN log probabilities {when}" in " ".join(text.split())


def test_generation_is_greedy_whatever_the_model_prefers(copy):
    before = briefly(copy)[1].partition("prefill")[0]
    edit(copy / "generation_config.json", num_beams=2, num_return_sequences=2, return_dict_in_generate=True)
    edit(copy / "generation_config.json", _from_model_config=False)
    assert briefly(copy)[1].partition("prefill")[0].split()[:20] == before.split()[:20]


@pytest.mark.parametrize("version", ["4.57.1", "5.9.0.dev0"])
def test_an_old_transformers_is_explained(folder, monkeypatch, version):
    monkeypatch.setattr("transformers.__version__", version)
    code, text = briefly(folder)
    assert code == 2 and f"needs transformers 5.17, and {version} is installed" in text
