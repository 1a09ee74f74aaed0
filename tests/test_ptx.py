"""What NVIDIA's assembler makes of the GPU's kernels. It needs no card."""

import importlib.metadata
import re
import subprocess

import pytest

from gpulsq.backend.kernels import levels, library
from gpulsq.backend.kernels.gpu import jobs


@pytest.fixture(scope="module")
def ptxas():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs ptxas, from the extra [emulator]")
    return next(file.locate() for file in files if file.stem == "ptxas")


@pytest.mark.parametrize("card", ["sm_80", "sm_90", "sm_120"])
def test_nothing_spills_or_lies_in_local_memory(ptxas, tmp_path, card):
    (tmp_path / "kernels.ptx").write_bytes(library.code_for(levels.GPU))
    command = [ptxas, "--verbose", f"--gpu-name={card}", "kernels.ptx"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    found = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", said)
    assert found == [("0", "0")] * len(jobs.KERNELS), said


def test_doubled_arithmetic_cannot_be_contracted(ptxas):
    """The assembler may fuse a product into a sum unless either says how to round."""
    ptx = library.code_for(levels.GPU).decode()
    add_up = ptx[ptx.index(".entry add_up") :].partition("\n}")[0]
    assert add_up.count("sub.rn.f64") >= 5
    assert not re.search(r"\b(add|sub|mul)\.f64", add_up)
