"""The acceptance cases, if they lie beside the checkout, on every device and down the CUDA path."""

import sys

import pytest
from support import ROOT

FOLDER = ROOT.parent / "shared/acceptance"
if not FOLDER.is_dir():
    pytest.skip("there are no acceptance cases beside this checkout", allow_module_level=True)
sys.path.append(str(FOLDER))
harness = pytest.importorskip("harness")
CASES = harness.load_cases(FOLDER / "loops.py")
FAULTS = harness.load_cases(FOLDER / "faults.py")


@pytest.mark.parametrize(("name", "mode"), [(name, mode) for name, case in CASES.items() for mode in case.modes])
def test_case(name, mode, any_device):
    harness.check(CASES[name], mode, any_device)


@pytest.mark.parametrize(("name", "mode"), [(name, mode) for name, case in FAULTS.items() for mode in case.modes])
def test_fault(name, mode, device):
    harness.check(FAULTS[name], mode, device)
