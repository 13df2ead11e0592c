"""Calibration files as people have them."""

import json
import wave

import numpy as np
import pytest
from PIL import Image

from fx2onnx import InputError
from fx2onnx.serialization.samples import MOST_SAMPLES, SampleFiles

TEXTS = ["Café; open, late", "Two"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffCafé; open, late \r\n\r\nTwo"),
        ("a.CSV", 'Reviews\n\nid;Text\n1;"Café; open, late"\n\n;\n2;Two\n'),
        ("a.tsv", "label\tsentence\n1\tCafé; open, late\n0\tTwo\n"),
        ("a.jsonl", '{"id": "1", "text": "Café; open, late"}\n\n{"n": 2, "review": "Two"}\n{"text": null}'),
        ("a.jsonl", '"Café; open, late"\n{"messages": [{"role": "user", "content": "Two"}]}'),
        ("a.json", json.dumps({"version": "1", "data": TEXTS})),
        ("corpus", "Café; open, late\nTwo\n"),
    ],
)
def test_texts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert list(SampleFiles(tmp_path / name).read("text")) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "holds no text"),
        ("a.txt", "text".encode("utf-16"), "Save it as UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.csv", "title,body\na,b", "which of its fields is the text: title,body"),
        ("a.jsonl", '{"title": "a", "body": "b"}', "which of its fields is the text: title, body"),
        ("a.jsonl", '"a"\n{"text"', "line 2 is not JSON"),
        ("a.png", "", "holds no text, but images"),
    ],
)
def test_bad_texts(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=message):
        list(SampleFiles(tmp_path).read("text"))


def test_a_large_file_gives_passages_from_all_over(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"line {n:05}\n" for n in range(25_600)))
    passages = list(SampleFiles(tmp_path).read("text"))
    assert len(passages) == MOST_SAMPLES and max(map(len, passages)) < 1100
    assert passages[-1].startswith("line 25400\nline 25401")


def test_images_of_any_mode_among_other_files(tmp_path):
    (tmp_path / "cats").mkdir()
    turned = Image.Exif()
    turned[0x112] = 6
    Image.new("RGB", (8, 4), (128,) * 3).save(tmp_path / "cats" / "a.JPG", exif=turned)
    Image.new("LA", (4, 8), (128, 255)).save(tmp_path / "b.png")
    Image.fromarray(np.full((8, 4), 128 << 8, np.uint16)).save(tmp_path / "c.png")
    for name in ("._b.png", "labels.txt", "Thumbs.db"):
        (tmp_path / name).write_text("no image")
    images = [np.asarray(image) for image in SampleFiles(tmp_path).read("images")]
    np.testing.assert_array_equal(images, np.full((3, 8, 4, 3), 128))
    (tmp_path / "d.png").write_text("no image")
    with pytest.raises(InputError, match=r"Cannot read the calibration file .*d\.png"):
        list(SampleFiles(tmp_path).read("images"))


@pytest.mark.parametrize("rate", [8000, 44100])
def test_audio_is_mixed_and_resampled(tmp_path, rate):
    pytest.importorskip("soundfile")

    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)

    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, rate, 0, "NONE", ""))
        file.writeframes(np.stack([tone(rate) * 2**14, 0 * tone(rate)], 1).astype("<i2").tobytes())
    (samples,) = SampleFiles(tmp_path).read("audio", sampling_rate=16000)
    np.testing.assert_allclose(samples, tone(16000) / 4, atol=1e-3)
