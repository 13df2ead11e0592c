import errno
import io
import os
import stat
import threading
import tracemalloc
import weakref

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from onnx_ir.tensor_adapters import TorchTensor

from fx2onnx import SaveError
from fx2onnx.serialization import check_destination, save, save_model, streaming

BOTH_FORMS = pytest.mark.parametrize("external_data", [False, True])


def model_of(**tensors):
    """A model that returns its weights."""
    weights = [ir.val(name, t.dtype, t.shape, const_value=t) for name, t in tensors.items()]
    nodes = [
        ir.node("Identity", [weight], outputs=[ir.val(f"{weight.name}_out", weight.dtype, weight.shape)])
        for weight in weights
    ]
    outputs = [node.outputs[0] for node in nodes]
    graph = ir.Graph([], outputs, nodes=nodes, initializers=weights, opset_imports={"": 21}, name="main")
    return ir.Model(graph, ir_version=10, producer_name="test", metadata_props={"key": "value"})


def filled(value):
    return model_of(a=TorchTensor(torch.full([300], value)), b=TorchTensor(torch.full([int(value), 90], 1.0)))


def lazy(make, size):
    return ir.LazyTensor(make, ir.DataType.FLOAT, ir.Shape([size]))


def run(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {})


def content_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@BOTH_FORMS
@pytest.mark.parametrize("chunk_bytes", [100, 1 << 20])
def test_every_kind_of_weight_keeps_its_values(path, external_data, chunk_bytes, monkeypatch):
    monkeypatch.setattr(streaming, "_CHUNK_BYTES", chunk_bytes)
    base = torch.randn(70, 30, generator=torch.Generator().manual_seed(0))
    tensors = {
        "parameter": torch.nn.Parameter(base),
        "transposed": base.T,
        "permuted": base.view(7, 10, 30).permute(2, 0, 1),
        "strided": base[3::2, 1::3],
        "expanded": base[0].expand(1, 9, 30),
        "negated_view": torch.complex(base, base).conj().imag[0, 0],
        "scalar": base[1, 1],
        "empty": base[:0],
        "bfloat16": base.bfloat16().T,
        "bool": base > 0,
        "int64": base.long(),
    }
    expected = {name: TorchTensor(tensor.detach().resolve_neg().clone()) for name, tensor in tensors.items()}
    others = {
        "lazy": lazy(lambda: TorchTensor(base.flatten() * 2), base.numel()),
        "int4": ir.Tensor(np.arange(1001).astype(np.int8) % 8, ir.DataType.INT4),
        "numpy": ir.tensor(np.arange(5)),
    }
    model = model_of(**{name: TorchTensor(tensor) for name, tensor in tensors.items()}, **others)

    save_model(model, path, external_data=external_data)

    onnx.checker.check_model(path, full_check=True)
    saved = {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}
    for name, tensor in (expected | others).items():
        assert (saved[name].raw_data, list(saved[name].dims)) == (tensor.tobytes(), list(tensor.shape)), name


def test_the_file_says_what_the_reference_serialiser_says(path):
    model = model_of(
        w=ir.tensor(np.ones(3), doc_string="doc"), s=ir.StringTensor([b"a"], shape=ir.Shape([1]))
    )
    for weight in model.graph.initializers.values():
        weight.metadata_props["origin"] = "somewhere"
    save_model(model, path)
    assert onnx.load(path) == ir.to_proto(model)


@BOTH_FORMS
def test_saving_again_gives_the_same_bytes_and_leaves_the_model_alone(path, external_data):
    model = filled(2.0)
    text, tensor = str(model), model.graph.initializers["a"].const_value
    save_model(model, path, external_data=external_data)
    first = content_of(path.parent)
    save_model(model, path, external_data=external_data)
    assert content_of(path.parent) == first
    assert str(model) == text
    assert model.graph.initializers["a"].const_value is tensor
    assert run(path)[0].tolist() == [2.0] * 300


def test_a_stream_gets_the_bytes_of_the_file_even_when_it_takes_few_at_a_time(path):
    class Narrow(io.RawIOBase):
        received = b""

        def write(self, data):
            self.received += bytes(data[:7])
            return len(data[:7])

    buffer, narrow = io.BytesIO(), Narrow()
    for destination in (path, buffer, narrow):
        save_model(filled(1.0), destination)
    assert buffer.getvalue() == narrow.received == path.read_bytes()


@BOTH_FORMS
def test_lazy_weights_are_computed_once_and_held_one_at_a_time(path, external_data):
    made = []

    def make():
        assert sum(earlier() is not None for earlier in made) <= 1
        array = np.ones(1000, np.float32)
        made.append(weakref.ref(array))
        return ir.tensor(array)

    save_model(model_of(**{name: lazy(make, 1000) for name in "abcd"}), path, external_data=external_data)
    assert len(made) == 4


def test_weights_are_not_copied_whole(path, monkeypatch):
    monkeypatch.setattr(streaming, "_CHUNK_BYTES", 1 << 18)
    weight = torch.ones(1000, 2000)
    model = model_of(plain=TorchTensor(weight), transposed=TorchTensor(weight.T))
    tracemalloc.start()
    save_model(model, path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weight.nbytes / 4


def test_a_model_past_the_limit_gets_an_external_data_file_with_aligned_offsets(path, monkeypatch):
    monkeypatch.setattr(save, "_LARGEST_FILE", 2000)
    sizes = {"small": 4, "odd": 301, "next": 301, "large": 1 << 18}
    save_model(model_of(**{name: TorchTensor(torch.ones(size)) for name, size in sizes.items()}), path)
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    offsets = [int(entry.value) for t in tensors for entry in t.external_data if entry.key == "offset"]
    assert offsets == [0, 4096, 65536]
    assert [output.sum() for output in run(path)] == list(sizes.values())


def test_a_model_past_the_limit_is_refused_where_it_can_have_no_external_data_file(path):
    model = model_of(huge=lazy(pytest.fail, 2**29))
    with pytest.raises(SaveError, match="at most 2 GB"):
        save_model(model, path, external_data=False)
    with pytest.raises(SaveError, match="stream cannot have an external data file"):
        save_model(model, io.BytesIO())


def test_the_external_data_file_can_be_named(path):
    save_model(filled(1.0), path, external_data=True, data_file_name="model.onnx_data")
    assert sorted(content_of(path.parent)) == ["model.onnx", "model.onnx_data"]
    assert run(path)[0][0] == 1
    for name in ("model.onnx", "folder/weights", ""):
        with pytest.raises(SaveError, match="name of the data file"):
            save_model(filled(1.0), path, external_data=True, data_file_name=name)


@BOTH_FORMS
def test_progress_ends_at_the_size_on_disk(path, external_data):
    seen = []
    save_model(filled(1.0), path, external_data=external_data, progress=lambda *step: seen.append(step))
    size = sum(map(len, content_of(path.parent).values()))
    assert seen == sorted(seen)
    assert seen[-1] == (size, size)


@BOTH_FORMS
@pytest.mark.parametrize("previous", [None, False, True])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), SaveError)],
)
def test_a_failure_at_any_step_leaves_one_whole_model(path, external_data, previous, failure, raised):
    save_model(filled(2.0), path, external_data=external_data)
    new = content_of(path.parent)
    for file in list(path.parent.iterdir()):
        file.unlink()
    if previous is not None:
        save_model(filled(1.0), path, external_data=previous)
    old = content_of(path.parent)

    def step(*_):
        nonlocal steps_left
        steps_left -= 1
        if steps_left == 0:
            raise failure

    def failing(move):
        def moved(source, target):
            step()
            move(source, target)
            if target != path:  # once the model is in place, the save has succeeded
                step()

        return moved

    for failing_step in range(1, 100):
        steps_left = failing_step
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "rename", failing(os.rename))
            patch.setattr(os, "replace", failing(os.replace))
            try:
                save_model(filled(2.0), path, external_data=external_data, progress=step)
            except raised:
                assert content_of(path.parent) == old
            else:
                break
    assert failing_step > 10
    assert content_of(path.parent) == new


def test_a_weight_that_cannot_be_read_is_named(path):
    with pytest.raises(SaveError, match="'absent' cannot be read"):
        save_model(model_of(absent=TorchTensor(torch.empty(3, device="meta"))), path)
    with pytest.raises(SaveError, match="'short' has 8 bytes"):
        save_model(model_of(short=lazy(lambda: TorchTensor(torch.ones(2)), 3)), path)
    assert not content_of(path.parent)


def test_an_external_data_file_that_the_replaced_model_did_not_use_is_kept(path):
    save_model(filled(1.0), path, external_data=True)
    renamed = path.rename(path.with_name("renamed.onnx"))
    for _ in range(2):
        save_model(filled(2.0), path)
    assert run(renamed)[0][0] == 1


def test_a_model_can_be_saved_over_the_files_it_was_loaded_from(path):
    save_model(filled(3.0), path, external_data=True)
    save_model(ir.load(path), path, external_data=True)
    assert run(path)[0][0] == 3


def test_a_new_file_has_normal_permissions_and_a_replaced_one_keeps_its_own(path):
    ordinary = path.with_name("ordinary")
    ordinary.touch()
    save_model(filled(1.0), path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    save_model(filled(1.0), path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@BOTH_FORMS
def test_a_link_is_written_through(path, external_data):
    link = path.with_name("latest.onnx")
    link.symlink_to(path.name)
    save_model(filled(2.0), link, external_data=external_data)
    assert link.is_symlink()
    assert run(link)[0][0] == run(path)[0][0] == 2


def test_a_link_into_another_folder_cannot_have_an_external_data_file(path):
    link = path.parent / "links" / "model.onnx"
    link.parent.mkdir()
    link.symlink_to(path)
    with pytest.raises(SaveError, match="link into another folder"):
        save_model(filled(1.0), link, external_data=True)


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    received = []
    reader = threading.Thread(target=lambda: received.append(path.read_bytes()), daemon=True)
    reader.start()
    save_model(filled(2.0), path)
    reader.join(timeout=30)
    assert path.is_fifo()
    assert run(received[0])[0][0] == 2


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("missing/model.onnx", "Create its folder"),
        ("file/model.onnx", "not a folder"),
        (".", "name of a file"),
        ("new/", "name of a file"),
        ("x" * 300, "shorter name"),
    ],
)
def test_an_unwritable_path_gets_a_remedy(tmp_path, name, remedy):
    (tmp_path / "file").touch()
    with pytest.raises(SaveError, match=remedy):
        check_destination(f"{tmp_path}/{name}")
    with pytest.raises(SaveError, match=remedy):
        save_model(filled(1.0), f"{tmp_path}/{name}")
    assert list(content_of(tmp_path)) == ["file"]


def test_a_text_stream_is_refused():
    with pytest.raises(SaveError, match="'wb'"):
        save_model(filled(1.0), io.StringIO())
