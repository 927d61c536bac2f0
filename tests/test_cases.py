import pytest

from tilestep.harness.cases.correctness import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.family}: {case.label}")
def test_case_matches_the_oracle(case, where):
    case.verify(where.device, where.backend)
