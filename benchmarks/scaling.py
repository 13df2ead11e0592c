"""Export time against depth, and for a tiny model. Time should grow in step with the graph.

python benchmarks/scaling.py
"""

import argparse
import io
import time

import torch
from torch import nn

import fx2onnx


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


def measure(model: nn.Module, repeats: int) -> tuple[int, float]:
    """The number of nodes, and the least seconds that an export with saving takes."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        shapes = ({0: "batch", 1: "length"},)
        program = fx2onnx.export(model.eval(), (torch.ones(2, 3, 8),), io.BytesIO(), dynamic_shapes=shapes)
        times.append(time.perf_counter() - start)
    return len(program.model.graph), min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[50, 500, 5000])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    measure(nn.ReLU(), 1)  # pays for the imports

    print("| Model | Nodes | Seconds | Times the row above |\n|---|--:|--:|--:|")
    nodes, seconds = measure(nn.Linear(8, 8), 1)
    print(f"| one linear layer | {nodes} | {seconds:.3f} | |")
    previous = None
    for layers in options.layers:
        nodes, seconds = measure(nn.Sequential(*(Block(8) for _ in range(layers))), options.repeats)
        growth = f"{seconds / previous:.1f}" if previous else ""
        print(f"| {layers:,} blocks | {nodes:,} | {seconds:.2f} | {growth} |", flush=True)
        previous = seconds


if __name__ == "__main__":
    main()
