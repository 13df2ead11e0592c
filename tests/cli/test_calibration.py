"""`--calibration`: the calls that files become."""

import inspect
import json

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from fx2onnx.cli import app
from fx2onnx.cli.loading.calibration import NORMALIZATIONS, calls_from, sample_files
from fx2onnx.cli.loading.calls import InputBinder
from fx2onnx.core.signature import Call

DATA = torch.arange(30.0).view(5, 6)
CONVOLUTION = "from torch import nn\nnet = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))\n"


def calls(path, example, normalization=None):
    bind = InputBinder(inspect.signature(lambda x: x)).call_from
    return [
        call.args[0]
        for call in calls_from(sample_files(str(path)), Call((example,), {}), bind, normalization)
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda: np.save("data/all.npy", DATA),
        lambda: np.savez("data/all.npz", x=DATA),
        lambda: torch.save([(row[None],) for row in DATA], "data/calls.pt"),
        lambda: [np.save(f"data/{n}.npy", row) for n, row in enumerate(DATA)],
        lambda: np.save("data/batches.npy", DATA[torch.arange(6).clamp(max=4)].view(3, 2, 6)),
    ],
)
def test_tensors_come_in_the_examples_batches(project, save):
    (project / "data").mkdir()
    save()
    found = calls("data", torch.zeros(2, 6))
    torch.testing.assert_close(torch.stack(found), DATA[[0, 1, 2, 3, 4, 4]].view(3, 2, 6))


def test_images_are_fitted_and_scaled():
    Image.new("RGB", (30, 9), (255, 0, 51)).save("a.png")
    (found,) = calls("a.png", torch.zeros(1, 3, 4, 5), NORMALIZATIONS["signed"])
    torch.testing.assert_close(found, torch.tensor([1, -1, -0.6]).view(1, 3, 1, 1).expand(1, 3, 4, 5))


def test_the_command_calibrates_on_a_folder_of_images(project):
    (project / "small.py").write_text(CONVOLUTION)
    (project / "photos").mkdir()
    for n, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 12, 12, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"photos/{n}.png")

    def run(*flags):
        fixed = [
            "export",
            "small.py:net",
            "--input",
            "float32[1,3,12,12]",
            "-o",
            "a.onnx",
            "--quantize",
            "int8",
        ]
        return CliRunner().invoke(app, [*fixed, "--json", "--calibration", *flags])

    assert "does not exist" in run("fotos").output
    assert "--pixels" in run("photos").output and not (project / "a.onnx").exists()
    report = json.loads(run("photos", "--pixels", "unit").stdout)["quantization"]
    assert (report["scheme"], report["calibration_calls"]) == ("static int8", 3)
    assert report["error"] < 0.03
