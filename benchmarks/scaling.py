"""Export time against depth, and for a tiny model. Time should grow in step with the graph."""

import io
import time

import torch
from torch import nn

import fx2onnx
from benchmarks.measuring import Row, in_new_process

BLOCKS = 0, 50, 500, 5000


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.Linear(width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(gate.sigmoid() * value).tanh()


def measure(blocks: int) -> Row:
    """No blocks stands for one linear layer."""
    return in_new_process(_measure, blocks)


def _measure(blocks: int) -> Row:
    _export(nn.ReLU())  # pays for the imports
    model = nn.Sequential(*(Block(8) for _ in range(blocks))) if blocks else nn.Linear(8, 8)
    start = time.process_time()
    program = _export(model)
    return {"seconds": round(time.process_time() - start, 3), "nodes": len(program.model.graph)}


def _export(model: nn.Module) -> fx2onnx.Program:
    shapes = ({0: "batch", 1: "length"},)
    return fx2onnx.export(model.eval(), (torch.ones(2, 3, 8),), io.BytesIO(), dynamic_shapes=shapes)
