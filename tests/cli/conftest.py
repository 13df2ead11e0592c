import sys

import pytest

NETS = """
from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from neighbour import WIDTH

print("a script's own chatter")


@dataclass
class Settings:
    width: int = WIDTH


class Net(nn.Module):
    def __init__(self, classes=2, label="plain"):
        super().__init__()
        self.label = label
        self.body = nn.Linear(Settings().width, classes)
        self.drop = nn.Dropout()

    def forward(self, x, shift=None, scale=1.0):
        y = self.drop(self.body(x)) * scale
        return y if shift is None else y + shift


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
        self.second.weight = self.first.weight

    def forward(self, *xs):
        return self.second(self.first(sum(xs)))


class Opaque(nn.Module):
    def __init__(self):
        super().__init__()
        torch.library.custom_op("nets::opaque", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
        torch.library.register_fake("nets::opaque", torch.empty_like)

    def forward(self, x):
        return torch.ops.nets.opaque(x)


class Named(nn.Module):
    def forward(self, x):
        return {"[bold]a\\x1b[2J": x + 1}


def make(classes):
    return Net(classes)


def broken():
    return Net(1 // 0)


built = Net()
number = 3
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder, as the current one, with models in nets.py."""
    (tmp_path / "nets.py").write_text(NETS)
    (tmp_path / "neighbour.py").write_text("WIDTH = 3\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
