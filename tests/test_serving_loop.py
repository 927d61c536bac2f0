import runpy

import pytest
from helpers import ROOT

pytest.importorskip("transformers")


def test_a_request_joins_in_anothers_place_and_all_match_transformers(capsys):
    runpy.run_path(str(ROOT / "examples" / "serving_loop.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "step: 70 in place 1, 5 in place 0\n" in printed and "step: 1 in place 0, 20 in place 1\n" in printed
    assert "the logits of all 3 requests match transformers" in printed
