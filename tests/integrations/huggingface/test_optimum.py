"""Folders in optimum, and in sentence-transformers, which loads them through it."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import fx2onnx
from tests.integrations.diffusers import pipelines

pytestmark = pytest.mark.consumers

SENTENCES, TEXT = "sentence-transformers/all-MiniLM-L6-v2", "The capital of France is"
# optimum needs older releases of the libraries than we do, so they go before ours in a process of its own.
PACKAGES = (
    *("optimum-onnx==0.1.*", "optimum==2.1.*", "transformers==4.57.*", "huggingface-hub==0.36.*"),
    *("tokenizers==0.22.*", "diffusers==0.35.*", "sentence-transformers==5.1.*"),
    *("scikit-learn", "joblib", "threadpoolctl", "narwhals", "cloudpickle", "requests"),
)
DRAWING = {"prompt": "a b", "height": 8, "width": 16, "num_inference_steps": 2, "output_type": "np"}
DRAWING["max_sequence_length"] = 6  # of the zeros in place of T5, on which releases of diffusers differ
SCRIPT = f"""
import numpy as np, torch
from optimum.onnxruntime import ORTDiffusionPipeline
from sentence_transformers import SentenceTransformer
from transformers import PreTrainedTokenizerFast

model = SentenceTransformer("sentences", backend="onnx", model_kwargs={{"file_name": "model.onnx"}})
np.save("sentences.npy", model.encode({TEXT!r}))
for name, count in (("stable_diffusion", 1), ("stable_diffusion_3", 2)):
    parts = ["tokenizer", "tokenizer_2"][:count]
    # This release reads only the fast form of a tokenizer that a later one saved.
    file, settings = f"{{name}}/tokenizer/tokenizer.json", dict(pad_token="<|endoftext|>", model_max_length=6)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=file, **settings)
    pipeline = ORTDiffusionPipeline.from_pretrained(name, export=False, **dict.fromkeys(parts, tokenizer))
    np.save(f"{{name}}.npy", pipeline(**{DRAWING}, generator=torch.manual_seed(0)).images)
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimum")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", folder / "packages", *PACKAGES], check=True)
    fx2onnx.export_pretrained(SENTENCES, folder / "sentences", verify=False)
    for name in ("stable_diffusion", "stable_diffusion_3"):
        getattr(pipelines, name)().save_pretrained(folder / "saved" / name)
        fx2onnx.export_pretrained(folder / "saved" / name, folder / name, verify=False)
    environment = os.environ | {"PYTHONPATH": str(folder / "packages")}
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=folder, env=environment)
    return lambda name: np.load(folder / f"{name}.npy")


@torch.no_grad()
def test_sentence_transformers_pools_and_normalizes(results):
    batch = transformers.AutoTokenizer.from_pretrained(SENTENCES)(TEXT, return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(SENTENCES)(**batch)[0][0].mean(0)
    np.testing.assert_allclose(results("sentences"), mean / mean.norm(), atol=1e-5)


@pytest.mark.parametrize("name", ["stable_diffusion", "stable_diffusion_3"])
def test_a_pipeline_draws_the_same_image(name, results):
    expected = getattr(pipelines, name)()(**DRAWING, generator=torch.manual_seed(0)).images
    np.testing.assert_allclose(results(name), expected, atol=1e-3)
