import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.utils import to_blocked

from scaledmm.formats import layouts


@pytest.mark.parametrize("layout", layouts.LAYOUTS.values(), ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (5, 9), (130, 3), (256, 16)])
def test_a_layout_is_a_permutation_of_its_padded_matrix(layout, rows, columns):
    padded_rows, padded_columns = layout.padded(rows, columns)
    offsets = layout.offset(np.arange(padded_rows)[:, None], np.arange(padded_columns), rows, columns)
    assert sorted(offsets.ravel()) == list(range(layout.size(rows, columns)))


def test_the_cuda_swizzle_is_torchaos():
    scales = torch.arange(1.0, 1 + 130 * 9).reshape(130, 9)
    offsets = layouts.SWIZZLE_32_4_4.offset(torch.arange(130)[:, None], torch.arange(9), 130, 9)
    assert torch.equal(to_blocked(scales).flatten()[offsets], scales)


@pytest.mark.parametrize(
    ("layout", "offset"),
    [
        (layouts.PLAIN, 49 * 14 + 13),
        (layouts.SWIZZLE_32_8, 3 * 256 + 64 + 4 + 2 + 1),
        (layouts.SWIZZLE_MN_K4, 3 * 52 * 4 + 49 * 4 + 1),
        (layouts.K_FIRST, 13 * 50 + 49),
    ],
    ids=str,
)
def test_the_last_entry_of_50_by_14_scales(layout, offset):
    assert layout.offset(49, 13, 50, 14) == offset
