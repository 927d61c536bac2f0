"""These tests need SGLang. They take their checkpoints and their reference from the tests of the vLLM plugin."""

import sys
from pathlib import Path

import pytest

pytest.importorskip("sglang")
sys.path.append(str(Path(__file__).parents[1] / "vllm" / "engine"))
