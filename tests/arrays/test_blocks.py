import numpy as np
import pytest

from jaxconv._arrays.blocks import Blocks


@pytest.mark.parametrize("limit", [1, 5, 23, 60, 1000])
def test_numbered_blocks_count_each_position_once(limit):
    blocks, counts = Blocks.of_at_most(limit, (3, 7, 11)), np.zeros((3, 7, 11), int)
    assert np.prod(blocks.size) <= limit
    for number in range(blocks.count):
        block = blocks.block(number)
        box = tuple(slice(int(i), int(i) + n) for i, n in zip(block.start, block.size))
        counts[box] += np.asarray(block.zero_repeats(np.ones(block.size, np.int32)))
    np.testing.assert_array_equal(counts, 1)
