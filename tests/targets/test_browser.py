"""Files for the web target, run by onnxruntime-web in a headless Chromium."""

import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision

import fx2onnx
from fx2onnx.targets import TARGETS
from tests.builder.test_checks import export_limited, limited
from tests.integrations.transformers.test_quantized_folders import TEXTS, saved
from tests.integrations.transformers.tiny import left_padded, tiny
from tests.targets.browser import BrowserError, open_browser
from tests.targets.quantized_models import Residual, quantized, relative_error

pytestmark = [pytest.mark.consumers, pytest.mark.filterwarnings("ignore:The WebGPU provider")]

WASM, WEBGPU = ("onnxruntime-web/wasm", "wasm"), ("onnxruntime-web/webgpu", "webgpu")
PLACES = pytest.mark.parametrize(("build", "provider"), [WASM, WEBGPU, ("onnxruntime-web", "webgpu")])
# The export warns against the third.
QUANTIZED_PLACES = pytest.mark.parametrize(("build", "provider"), [WASM, WEBGPU])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None or shutil.which("npm") is None:
        pytest.skip("needs Chromium and Node.js")
    root, package = tmp_path_factory.mktemp("site"), f"onnxruntime-web@{TARGETS['web'].version}"
    subprocess.run(["npm", "install", "--prefix", root, "--ignore-scripts", package], check=True)
    with open_browser(chromium, root) as opened:
        yield opened


@pytest.fixture(scope="module")
def classifier(browser):
    torch.manual_seed(0)
    model, path = torchvision.models.resnet18(num_classes=10).eval(), browser.root / "resnet.onnx"
    sizes = ({0: "batch", 2: "height", 3: "width"},)
    fx2onnx.export(model, (torch.randn(2, 3, 64, 64),), path, dynamic_shapes=sizes, target="web")
    return model, path


@PLACES
@torch.no_grad()
def test_a_vision_model_gives_eagers_result_at_another_size(browser, classifier, build, provider):
    (model, path), x = classifier, torch.randn(1, 3, 33, 40)
    ((logits,),) = browser.run(path, [{"x": x.numpy()}], build, provider)
    np.testing.assert_allclose(logits, model(x), rtol=1e-3, atol=1e-4)


def test_a_vision_model_stays_on_the_gpu(browser, classifier):
    kernels = browser.kernels(classifier[1], {"x": np.ones((1, 3, 32, 32), "f")}, *WEBGPU)
    assert {provider for _, provider in kernels} == {"WebGpu"}


@pytest.fixture(scope="module", params=["int4", "int8"])
def decoder(browser, request):
    model = tiny("llama", hidden_size=64, intermediate_size=64, head_dim=16, initializer_range=0.1)
    source, folder = saved(model, browser.root / "source"), browser.root / request.param
    options = {"target": "web", "quantize": request.param, "calibration": TEXTS, "verify": False}
    fx2onnx.export_pretrained(source, folder, **options)
    return model, folder / "model.onnx"


def decoded(run, ids, mask, prompt):
    """The last logits of the prompt, and of each further token, which is given with the cache."""
    names = [f"past_key_values.{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    past, rows, start = [np.zeros((len(ids), 2, 0, 16), "f")] * len(names), [], 0
    positions = (mask.cumsum(1) - 1).clip(0)
    for end in range(prompt, ids.shape[1] + 1):
        new = {"input_ids": ids[:, start:end], "position_ids": positions[:, start:end]}
        logits, *past = run(new | {"attention_mask": mask[:, :end]} | dict(zip(names, past)))
        rows, start = [*rows, logits[:, -1]], end
    return np.stack(rows, 1)


@QUANTIZED_PLACES
@torch.no_grad()
def test_a_quantized_decoder_continues_a_padded_batch(browser, decoder, build, provider):
    (model, path), (ids, mask) = decoder, left_padded(7, 5)
    session, text = onnxruntime.InferenceSession(path), (ids.numpy(), mask.numpy(), 4)
    got = decoded(lambda feed: browser.run(path, [feed], build, provider)[0], *text)
    assert relative_error(got, torch.from_numpy(decoded(lambda feed: session.run(None, feed), *text))) < 0.05
    eager = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert relative_error(got, eager[:, 3:]) < 0.25
    assert path.stat().st_size < 0.7 * 4 * model.num_parameters()


@QUANTIZED_PLACES
def test_integer_convolutions(browser, build, provider):
    _, (x,), wanted = quantized(Residual, "web", "int8", path=(path := browser.root / "int8.onnx"))
    assert relative_error(browser.run(path, [{"image": x.numpy()}], build, provider)[0][0], wanted) < 0.05


@PLACES
def test_a_failed_check_is_an_error(browser, build, provider):
    export_limited(limited(lambda y: y), torch.ones(3), path := browser.root / "check.onnx", target="web")
    assert browser.run(path, [{"x": np.ones(4, "f")}], build, provider)[0][0].tolist() == [2] * 4
    with pytest.raises(BrowserError, match="cannot be reshaped"):
        browser.run(path, [{"x": np.ones(6, "f")}], build, provider)
