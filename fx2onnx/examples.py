"""A small model to try the exporter on: `fx2onnx export fx2onnx.examples:classifier -o classifier.onnx`."""

from typing import Any

import torch
from torch import nn


class Classifier(nn.Module):
    """Convolutions, then attention over their positions. It takes any batch size and any image size."""

    def __init__(self, classes: int = 10, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, stride=2, padding=1),
        )
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, classes)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        tokens = self.stem(images).flatten(2).transpose(1, 2)
        query, key, value = self.query_key_value(self.norm(tokens)).chunk(3, dim=-1)
        tokens = tokens + nn.functional.scaled_dot_product_attention(query, key, value)
        return {"logits": self.head(tokens.mean(dim=1))}

    # With these two methods, the command needs no --input.

    def example_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (torch.randn(2, 3, 32, 48),), {}

    def dynamic_shapes(self) -> dict[str, dict[int, str]]:
        return {"images": {0: "batch", 2: "height", 3: "width"}}


def classifier() -> Classifier:
    """An untrained Classifier in eval mode."""
    return Classifier().eval()
