import itertools
import random

import pytest

from dunnock.backends.planner import plan_layout
from dunnock.backends.protocol import ALIGNMENT, Buffer
from dunnock.ir.dims import Sizes, symbol


@pytest.mark.parametrize("seed", range(40))
def test_buffers_alive_together_never_overlap(seed):
    rng = random.Random(seed)
    buffers = [Buffer(rng.randrange(5000), step, step + rng.choice([0, 1, 1, 2, 9])) for step in range(60)]
    layout = plan_layout(buffers, Sizes({}))
    spans = {buffer: range(offset, offset + buffer.size) for buffer, offset in layout.offsets.items()}
    assert all(span.start % ALIGNMENT == 0 and span.stop <= layout.size for span in spans.values())
    for early, late in itertools.combinations(buffers, 2):
        if late.first <= early.last:
            assert not range(max(spans[early].start, spans[late].start), min(spans[early].stop, spans[late].stop))
    assert layout.size >= layout.largest_live >= max(buffer.size for buffer in buffers)


def test_a_chain_needs_only_its_largest_pair():
    buffers = [Buffer(symbol("n") * size, step, step + 1) for step, size in enumerate([1, 4, 2, 4, 1])]
    assert plan_layout(buffers, Sizes({"n": 64})).size == 6 * 64


@pytest.mark.parametrize(("last_read", "size"), [(1, 640), (2, 1280)])
def test_a_result_overwrites_its_operand_only_if_nothing_reads_it_later(last_read, size):
    operand = Buffer(640, 0, last_read)
    assert plan_layout([operand, Buffer(640, 1, 2, [operand])], Sizes({})).size == size
