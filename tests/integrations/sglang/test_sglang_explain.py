"""`tilestep explain --engine sglang` says what the plugin reports under SGLang's flags, on a card that is made up.

test_sglang_formats.py does the same for each format.
"""

import argparse

import pytest
from sglang_models import checkpoint
from sglang_runner import ServerArgs, assert_explained, load, reasons

from tilestep.harness.explain.cards import CARDS
from tilestep.harness.explain.sglang.flags import NOT_FOLLOWED, read_flags
from tilestep.integrations.sglang import obstacles, scope

pytestmark = pytest.mark.forked

# The kind of checkpoint, the flags, and the entry that must then have this reason.
CASES = [
    ("bf16", {}, "gdn_layers", "not known to be faster"),
    ("compressed int4", {}, "moe_layers", "not known to be faster"),
    ("compressed int4", {"load_format": "presharded"}, "moe_layers", "--load-format is presharded"),
    ("fp8 by block", {"enable_linear_replayssm": True}, "gdn_layers", "--enable-linear-replayssm is set"),
    ("bf16", {"moe_runner_backend": "deep_gemm"}, "moe_layers", "backend is deep_gemm"),
    ("bf16", {"enable_torch_compile": True}, "decoder_layers", "--enable-torch-compile is set"),
]


@pytest.mark.parametrize(("kind", "flags", "entry", "reason"), CASES, ids=[f"{case[0]}: {case[3]}" for case in CASES])
def test_it_gives_the_plugins_counts_and_reasons(tmp_path, monkeypatch, kind, flags, entry, reason):
    monkeypatch.setattr(scope, "Card", lambda *_: CARDS["H100"])
    checkpoint(tmp_path / "model", kind=kind)
    load(tmp_path / "model", tmp_path, backend="", **flags)
    (given,) = reasons(entry)
    assert reason in given
    assert_explained(tmp_path / "model", flags)


def test_it_knows_every_spelling_of_the_flags_that_matter():
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    actions = [action for action in parser._actions if action.dest in obstacles.FLAGS]
    for action in actions:
        for spelling in action.option_strings if "Deprecated" not in type(action).__name__ else ():
            assert getattr(read_flags([spelling, "2"]), action.dest) == 2, spelling
    assert {action.dest for action in actions} == obstacles.FLAGS.keys()
    assert {f"--{name.replace('_', '-')}" for name in NOT_FOLLOWED} <= parser._option_string_actions.keys()
