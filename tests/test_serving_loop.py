import runpy

import pytest
from helpers import ROOT

import tilestep

pytest.importorskip("transformers")


def run():
    runpy.run_path(str(ROOT / "examples" / "serving_loop.py"), run_name="__main__")


def test_prompts_decodes_and_drafts_all_match_transformers(capsys):
    run()
    printed = capsys.readouterr().out
    for step in ("70 in place 1, 5 in place 0", "1 in place 0, 20 in place 1", "1 in place 1"):
        assert printed.count(f"step: {step}\n") == 2
    assert "accepted: 2 1\n" in printed and "accepted: 1 3\n" in printed
    for name in ("Qwen3.5", "Qwen3-Next"):
        assert f"{name}: the logits of all 3 requests match transformers" in printed


def test_they_would_not_without_the_commit(monkeypatch):
    monkeypatch.setattr(tilestep, "gated_delta_commit", lambda *_: None)
    with pytest.raises(AssertionError, match="not close"):
        run()
