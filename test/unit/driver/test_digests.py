import numpy as np
from support import forks

from scaledmm.driver import digests


def test_each_byte_counts_for_its_own_buffer_on_any_number_of_threads():
    arrays = [np.zeros(size, np.uint8) for size in (3, 0, 9 << 20, 5 << 20)]
    buffers = [array.data for array in arrays]
    before = digests.of_buffers(buffers, 1)
    for index, at in (0, 2), (2, 0), (2, 4 << 20), (2, -1), (3, -1):
        arrays[index][at] = 1
        after = digests.of_buffers(buffers, 3)
        assert [each for each in range(4) if after[each] != before[each]] == [index]
        arrays[index][at] = 0

    def again():
        assert digests.of_buffers(buffers, 3) == before

    assert forks.exit_code_of(again) == 0
