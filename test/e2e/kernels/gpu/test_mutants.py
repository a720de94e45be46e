"""Each barrier and wait of the tuned kernels is deleted in turn. `pytest -s` prints the counts.

A deletion that is not reported must be harmless. For barriers, a second judge confirms that, which knows nothing of the
race checker: the result stays the same when some warps run as far ahead of the others as they can.
"""

import collections

import pytest
import torch
import torch.nn.functional as F
from support.calls import Matmuls, draw
from support.gpu import launches, mutants
from support.gpu.builds import build

from scaledmm.simulator.memory import KernelFaultError

pytestmark = pytest.mark.exhaustive


class Kernels(torch.nn.Module):
    """Each is one tile, and long enough to reuse every buffer of its pipeline."""

    def __init__(self):
        super().__init__()
        calls = [draw("rowwise", 128, 128, 1152), draw("mxfp4", 128, 64, 1024), draw("nvfp4", 4, 16, 512)]
        self.matmuls = Matmuls(calls, ["b"] * 3)

    def forward(self, q, k, *operands):
        return F.scaled_dot_product_attention(q, k, k), self.matmuls(*operands)


def is_barrier(site):
    return "bar" in site.kind and "mbarrier" not in site.kind


def skewed_results_are(expected, launch):
    try:
        return all((mutants.run_skewed(launch, first) == expected).all() for first in (True, False))
    except KernelFaultError:  # such as a hang, or an address that was read before it was written
        return False


@pytest.mark.parametrize(
    "target", ["cuda:sm_80", "cuda:sm_90", "cuda:sm_100", "rocm:gfx950", "rocm:gfx1100", "rocm:gfx1201"]
)
def test_a_deletion_is_reported_or_harmless(target, tmp_path):
    module, random = Kernels(), torch.Generator().manual_seed(0)
    inputs = *(torch.randn(1, 1, n, 32, generator=random).bfloat16() for n in (65, 384)), *module.matmuls.inputs()
    made = build(tmp_path, torch.export.export(module, inputs), target)
    ran = [each for each in launches.record(made.folder, [inputs], target)[1] if "dispatch" not in each.name]
    accounts = [mutants.account(launch) for launch in ran]
    counts = {
        group: collections.Counter(site.kind for account in accounts for site in getattr(account, group))
        for group in ("needed", "doubled", "spare")
    }
    print(target, len(ran), "kernels", *(f"\n  {group}: {each.total()} {dict(each)}" for group, each in counts.items()))
    assert len(ran) >= 4
    assert counts["spare"].keys() - mutants.MAY_ALL_BE_SPARE <= counts["needed"].keys() | counts["doubled"].keys()
    for launch, account in zip(ran, accounts, strict=True):
        if any(map(is_barrier, account.spare)):
            expected = launch.run()
            with mutants.without(launch, account.spare):  # a barrier may be spare only with the wait that it follows
                assert skewed_results_are(expected, launch), launch.name
    # The second judge can fail too.
    launch, account = next(pair for pair in zip(ran, accounts, strict=True) if pair[0].name.startswith("few_rows"))
    expected = launch.run()
    with mutants.without(launch, list(filter(is_barrier, account.needed + account.doubled + account.spare))):
        assert not skewed_results_are(expected, launch)
