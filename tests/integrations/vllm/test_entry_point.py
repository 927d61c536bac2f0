import re

from helpers import ROOT, run_python
from packaging.specifiers import SpecifierSet

from tilestep.integrations.vllm.releases import SUPPORTED


def test_without_the_switch_the_entry_point_imports_neither_vllm_nor_triton():
    declared = r'\[project.entry-points."vllm.general_plugins"\]\ntilestep = "(.*)"'
    entry_point = re.search(declared, (ROOT / "pyproject.toml").read_text())[1]
    code = f"import pkgutil, sys; pkgutil.resolve_name({entry_point!r})()\n"
    code += "print(sorted({'vllm', 'triton'} & set(sys.modules)))"
    done = run_python("-c", code, TILESTEP_VLLM="")
    assert done.stdout == "[]\n", done.stderr


def test_the_extra_and_ci_have_exactly_the_supported_releases():
    extra = SpecifierSet(re.search(r'vllm = \["vllm(.*)"\]', (ROOT / "pyproject.toml").read_text())[1])
    assert tuple(f"0.{minor}" for minor in range(100) if f"0.{minor}.1" in extra) == SUPPORTED
    assert f"VLLM_RELEASES ?= {' '.join(SUPPORTED)}\n" in (ROOT / "Makefile").read_text()


def test_a_missing_vllm_is_named():
    code = "import sys; sys.modules['vllm'] = None; from tilestep.integrations.vllm import register; register()"
    assert "UnsupportedVllm: vllm:__version__ cannot be loaded" in run_python("-c", code, TILESTEP_VLLM="all").stderr
