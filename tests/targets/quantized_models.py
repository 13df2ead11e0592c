"""Small models with each kind of layer that is quantized, and their export."""

import torch
import torch.nn.functional as F
from torch import nn

import fx2onnx


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second, self.last = (
            nn.Conv2d(n, 16, 3, padding=1) for n in (3, 16, 16, 16)
        )
        self.head = nn.Linear(16, 64)

    def forward(self, image):
        x = self.stem(image).relu()
        x = (x + self.second(F.relu6(self.first(x)))).relu()
        return self.head(self.last(F.max_pool2d(x, 2)).relu().mean((2, 3)))

    @staticmethod
    def call():
        return (torch.randn(2, 3, 8, 8),)


class Tied(nn.Module):
    """Its matrices have rows of 128, of 64, and of 72, which no block divides. One is read twice."""

    def __init__(self):
        super().__init__()
        self.table, self.twice = nn.Embedding(40, 128), nn.Linear(128, 128)
        self.layers = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 72), nn.Linear(72, 128))

    def forward(self, ids):
        return self.layers(self.twice(self.twice(self.table(ids)).tanh())) @ self.table.weight.T

    @staticmethod
    def call():
        return (torch.randint(40, (2, 6)),)


def quantized(kind, target, precision, scheme="auto", path=None, **options):
    """The program, a call that calibration did not see, and eager's result. No layer is widened."""
    torch.manual_seed(0)
    model, (call, *calls) = kind().eval(), (kind.call() for _ in range(5))
    settings = fx2onnx.Quantization(precision, scheme, max_error=1)
    options |= {"target": target, "quantize": settings, "calibration": calls, "verify": False}
    program = fx2onnx.export(model, calls[0], path, dynamic_shapes=({0: "batch"},), **options)
    return program, call, model(*call).detach()


def relative_error(got, wanted):
    return float((torch.as_tensor(got) - wanted).norm() / wanted.norm())
