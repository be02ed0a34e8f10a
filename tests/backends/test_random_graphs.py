"""Small random graphs, optimised and on the CPU, against the same graphs as they stand on the reference."""

import math
import random

import numpy as np
import pytest

from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from dunnock.ir import dims
from dunnock.ir.values import apply, constant, where
from dunnock.ops.composites.cumulative import accumulate
from dunnock.ops.composites.normalization import Softmax, Standardize
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import Concat, broadcast_to, move_axis, narrow, pad, reshape, transpose, unsqueeze
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.reduction import mean, reduce
from dunnock.plugin.cases.edges import over, same, window
from dunnock.plugin.cases.harness import case, check, given
from tests.backends.fences import FencedBackend

MOST_ELEMENTS = 20_000


class Grower:
    """Each method makes a node from `x`, or gives None where it does not apply."""

    def __init__(self, seed):
        self.random, self.rng, self.values = random.Random(seed), np.random.default_rng(seed), []

    def grow(self, x):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        self.values = [x]
        while len(self.values) < 14:
            value = self.random.choice(moves + [self.add_binary, self.add_transpose] * 2)(self.recent())
            if value is not None and 0 < value.rank < 6 and dims.Sizes({"n": 3})(value.type.size) < MOST_ELEMENTS:
                self.values.append(value)
        return [self.values[-1], self.values[-2], self.random.choice(self.values)]

    def recent(self):
        return self.random.choice(self.values[-1:] * 3 + self.values[-4:])

    def weights(self, *shape):
        return constant(self.rng.standard_normal(shape) / math.sqrt(math.prod(shape[:-1])), np.float32)

    def fixed_axis(self, x):
        return self.random.choice([axis for axis, extent in enumerate(x.shape) if isinstance(extent, int)] or [None])

    def add_unary(self, x):
        return self.random.choice([lambda: apply("tanh", x), lambda: -x, lambda: where(x > 0, x, x * 0.1)])()

    def add_binary(self, x):
        def fits(y):
            return y.rank <= x.rank and all(b in (a, 1) for a, b in zip(x.shape[::-1], y.shape[::-1]))

        pair = [x, self.random.choice(list(filter(fits, self.values)))]
        self.random.shuffle(pair)
        return apply(self.random.choice(["add", "subtract", "maximum"]), *pair)

    def add_affine(self, x):
        axis = self.fixed_axis(x)
        shape = () if axis is None else (x.shape[axis],) + (1,) * (x.rank - 1 - axis)
        amount = constant(self.rng.uniform(0.5, 2, shape), np.float32)
        return apply(self.random.choice(["add", "subtract", "multiply", "divide"]), x, amount)

    def add_transpose(self, x):
        return transpose(x, self.random.sample(range(x.rank), x.rank))

    def add_merge(self, x):
        axis = self.random.randrange(x.rank)
        return reshape(x, (*x.shape[:axis], dims.product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))

    def add_split(self, x):
        if (axis := self.fixed_axis(x)) is None:
            return None
        factor = self.random.choice([n for n in range(1, x.shape[axis] + 1) if x.shape[axis] % n == 0])
        return reshape(x, (*x.shape[:axis], factor, x.shape[axis] // factor, *x.shape[axis + 1 :]))

    def add_slice(self, x):
        if (axis := self.fixed_axis(x)) is None:
            return None
        start, step = self.random.randrange(x.shape[axis]), self.random.choice([1, 1, 2, -1])
        return narrow(x, axis, start, len(range(x.shape[axis])[start::step]), step)

    def add_concat(self, x):
        partners = [y for y in self.values if y.shape == x.shape]
        return Concat(self.random.randrange(x.rank))(x, *self.random.choices(partners, k=self.random.randint(1, 2)))

    def add_pad(self, x):
        before, after = ([self.random.choice([0, 0, 1]) for _ in x.shape] for _ in range(2))
        return pad(x, before, after, self.random.choice([0, 1]))

    def add_broadcast(self, x):
        wider = unsqueeze(x, [self.random.randint(0, x.rank)])
        return broadcast_to(wider, [2 if extent == 1 else extent for extent in wider.shape])

    def add_take(self, x):
        if (axis := self.fixed_axis(x)) is None:
            return None
        return Take(axis)(x, constant(self.rng.integers(-x.shape[axis], x.shape[axis], 3)))

    def add_reduction(self, x):
        axes = self.random.sample(range(x.rank), self.random.randint(1, min(x.rank, 2)))
        return mean(x, axes) if self.random.random() < 0.5 else reduce("maximum", x, axes)

    def add_running_total(self, x):
        axis = self.fixed_axis(x)
        return None if axis is None else accumulate("add", x, axis, backward=self.random.random() < 0.5) / x.shape[axis]

    def add_shared_weight(self, x):
        if not isinstance(x.shape[-1], int):
            return None
        shared, gain = self.weights(x.shape[-1], 5), self.weights(5)
        return matmul(x, shared) * gain + matmul(apply("tanh", x), shared)

    def add_normalization(self, x):
        axis = self.random.choice([x.rank - 1, self.random.randrange(x.rank)])
        return self.random.choice([Softmax(axis), Standardize(tuple(range(axis, x.rank)), 0.1)])(x)

    def add_gemm(self, x):
        if isinstance(x.shape[-1], int):
            return matmul(x, self.weights(x.shape[-1], self.random.choice([x.shape[-1], 5, 18])))
        return apply("tanh", matmul(x, move_axis(x, -1, -2)) / x.shape[-1]) if x.rank > 1 else None

    def add_window(self, x):
        if x.rank not in (3, 4) or not isinstance(channels := x.shape[1], int):
            return None
        image, sizes = move_axis(x, 1, -1), (self.random.choice([1, 3]),) * (x.rank - 2)
        if self.random.random() < 0.3:  # Only zeros may join a convolution's borders, and nothing a maximum's.
            border = (0, *(self.random.choice([0, 1]) for _ in sizes), 0)
            image = pad(image, border, border[::-1], self.random.choice([0, 0, 1]))
        result = self.random.choice(
            [
                lambda: same(image, self.weights(*sizes, channels, self.random.choice([channels, 9]))),
                lambda: same(image, self.weights(*sizes, 1, channels), channels),
                lambda: Pool("maximum", window(*sizes, stride=2, pads=(sizes[0] // 2,) * 2))(image),
            ]
        )()
        return move_axis(result, -1, 1)


@pytest.mark.parametrize("seed", range(300))
@pytest.mark.sampled(4)
def test_optimised_graph_agrees_with_the_plain_one(seed):
    shape = [("n", 8, 5, 6), (2, 4, "n", 6), (2, 9, 4, 4), ("n", 6, 18)][seed % 4]
    backends = [FencedBackend(backend) for backend in create_backends(["cpu"], Options(threads=2))]
    check(
        str(seed),
        case(Grower(seed).grow, given(*shape), sizes=over(n=[1, 3]), tolerance=1e-4, least_scale=0.1),
        backends,
    )
