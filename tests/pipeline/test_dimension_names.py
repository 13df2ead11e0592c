import pytest
import torch
import torch.nn.functional as F

import fx2onnx


def windows(x):
    """Its size is complex enough to be abbreviated."""
    for kernel, stride in (3, 2), (5, 3):
        x = F.max_pool1d(F.pad(x, (0, -x.shape[2] % 7)), kernel, stride)
    return x


def sizes_of_every_kind(x):
    return (
        windows(x),
        F.avg_pool1d(x, 3, 2, 1).flatten(),
        x[:, :, 2:9],
        x.repeat(1, 1, 2),
        F.interpolate(x, scale_factor=0.3),
        x.new_zeros(-(-x.shape[2] // 7), 300 - x.shape[2], x.shape[0] ** 2),
    )


def evaluated(name, known):
    """The size as optimum's IO binding finds it."""
    return int(eval(" ".join(str(known.get(token, token)) for token in str(name).split(" ")), {}))


@pytest.fixture(scope="module")
def program():
    shapes = ({0: "batch", 2: "samples"},)
    return fx2onnx.export(sizes_of_every_kind, (torch.ones(2, 1, 100),), dynamic_shapes=shapes)


@pytest.mark.parametrize(("batch", "samples"), [(1, 97), (3, 250)])
def test_the_names_of_output_sizes_evaluate_to_the_sizes(program, batch, samples):
    known = {"batch": batch, "samples": samples}
    declared = [[evaluated(name, known) for name in value.shape] for value in program.model.graph.outputs]
    assert declared == [list(y.shape) for y in sizes_of_every_kind(torch.ones(batch, 1, samples))]


def test_a_sum_is_named_as_optimum_names_it():
    shapes = ({0: "past"}, {0: "new"})
    program = fx2onnx.export(
        lambda a, b: torch.cat([a, b]), (torch.ones(2), torch.ones(3)), dynamic_shapes=shapes
    )
    assert program.model.graph.outputs[0].shape[0] == "new + past"
