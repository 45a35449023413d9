import subprocess
import sys

import numpy as np
import pytest
import torch

from gpuenc.linear_systems import solve

AFTER_SETTING_THREADS = """
import numpy as np, torch, gpuenc as ge
from gpuenc.functional import sparse_codes

torch.set_num_threads(2)
rng = np.random.default_rng(0)
labels = np.repeat([0, 1, 2], 200)
X = np.concatenate([rng.normal(size=(200, 4)) @ rng.normal(size=(4, 300)) for _ in range(3)])
assert ge.DictionaryPairClassifier(8, device="cpu").fit(X, labels).score(X, labels) == 1

x, atoms = torch.randn(3, 200, dtype=torch.float64, requires_grad=True), torch.eye(200, dtype=torch.float64)
codes = sparse_codes(x, atoms, 0.01)
torch.testing.assert_close(codes, torch.nn.functional.softshrink(x, 0.01))
torch.testing.assert_close(torch.autograd.grad(codes.sum(), x)[0], (x.abs() > 0.01).double())
"""


@pytest.mark.parametrize(("count", "size"), [(3, 5), (3, 200), (1, 200), (0, 200)])
def test_solve(rng, device, count, size):
    matrices, targets = rng.normal(size=(count, size, size)), rng.normal(size=(count, size, 2))
    found = solve(*(torch.as_tensor(array, device=device) for array in (matrices, targets)))
    np.testing.assert_allclose(matrices @ found.cpu().numpy(), targets, atol=1e-8)


@pytest.mark.parametrize("size", [5, 200])
def test_a_check_refuses_a_singular_matrix(size):
    matrices = torch.stack([torch.eye(size), torch.zeros(size, size)])
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        solve(matrices, torch.ones(2, size, 1), check=True)


def test_large_systems_after_the_number_of_threads_was_set():
    """In a process of its own, since the setting lasts, and the fault can be a hang."""
    finished = subprocess.run([sys.executable, "-c", AFTER_SETTING_THREADS], capture_output=True, timeout=300)
    assert (finished.returncode, finished.stdout) == (0, b""), finished.stderr.decode()
