"""The whole pipeline on random programs, where rules meet in ways that nobody planned."""

import random

import pytest

from fx2onnx.builder import DType
from fx2onnx.builder.shape_inference import broadcast_dims
from fx2onnx.core.symbolic import is_static
from tests.passes.graphs import SIZES, B, N, bools, f32, optimized, weight


class RandomProgram:
    """Each step makes a float32 value from earlier ones. It may fail to, and return its input."""

    def __init__(self, g, seed, flag):
        self.g, self.rng, self.flag = g, random.Random(seed), flag

    def grow(self, values, steps):
        values = list(values)
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(steps):
            x = self.rng.choice(values[-3:])
            values.append(self.rng.choice(kinds)(x, values) if 0 < x.rank < 5 else self.rng.choice(values))
        return values

    def partner(self, x, values):
        """Something that broadcasts with x."""
        g, rng = self.g, self.rng
        fitting = [
            y for y in values if all(a == b or 1 in (a, b) for a, b in zip(x.dims[::-1], y.dims[::-1]))
        ]
        dims = [size if is_static(size) and rng.random() < 0.5 else 1 for size in x.dims]
        others = [g.full(x.dims, rng.choice([0, 1, -0.0, 2]), DType.FLOAT), weight(g, "w", *dims)]
        return rng.choice(rng.choice([fitting, others]))

    def step_arithmetic(self, x, values):
        operands = self.rng.sample([x, self.partner(x, values)], 2)
        typed = f32(*broadcast_dims(*(value.dims for value in operands)))
        return self.g.op(self.rng.choice(["Add", "Sub", "Mul", "Max"]), *operands, outputs=typed)

    def step_where(self, x, values):
        y = self.partner(x, values)
        return self.g.Where(~(y < 1.0), x, y, outputs=f32(*broadcast_dims(x.dims, y.dims)))

    def step_cast(self, x, values):
        between = self.rng.choice([DType.INT64, DType.BOOL])
        return self.g.cast(self.g.cast(x, between), DType.FLOAT)

    def step_permute(self, x, values):
        return self.g.permute(x, self.rng.sample(range(x.rank), x.rank))

    def step_unsqueeze(self, x, values):
        return self.g.unsqueeze(x, self.rng.randrange(x.rank + 1))

    def step_reshape(self, x, values):
        first, *rest = self.rng.sample(x.dims, x.rank)
        return self.g.reshape(
            x, [first * rest[0], *rest[1:]] if rest and self.rng.random() < 0.5 else [first, *rest]
        )

    def step_expand(self, x, values):
        return self.g.expand(x, [self.rng.choice([2, N]) if size == 1 else size for size in x.dims])

    def step_cut_and_join(self, x, values):
        g, axis = self.g, self.rng.randrange(x.rank)
        if not is_static(x.dims[axis]) or x.dims[axis] < 2:
            return g.concat([x, -x], axis)
        middle = self.rng.randrange(1, x.dims[axis])
        parts = [g.narrow(x, axis, 0, middle), g.narrow(x, axis, middle, x.dims[axis] - middle)]
        return g.concat(self.rng.choices(parts, k=self.rng.randint(1, 3)), axis)

    def step_select(self, x, values):
        axis = self.rng.randrange(x.rank)
        return self.g.Gather(x, self.rng.choice([0, -1]), axis=axis) if is_static(x.dims[axis]) else x

    def step_control_flow(self, x, values):
        def body(*known):
            grown = self.grow([*values, *known], 2)
            return [self.rng.choice([y for y in grown if y.dims == x.dims]) for _ in "ab"]

        if self.rng.random() < 0.5:
            return self.rng.choice(self.g.cond(self.rng.choice([self.flag, True]), body, body))
        return self.rng.choice(
            self.g.loop(self.rng.choice([2, B - 1]), [x, -x], lambda index, *carries: body(*carries))
        )


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(30)
def test_optimizing_changes_no_result(seed):
    def body(g, x, y, flag):
        return RandomProgram(g, seed, flag).grow([x, y, weight(g, "start", 4, 1)], 16)[-3:]

    optimized(body, f32(B, N, 4), f32(N, 1), bools(), sizes=[*SIZES, {"B": 3, "N": 0}])
