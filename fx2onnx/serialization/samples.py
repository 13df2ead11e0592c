"""Reads calibration samples from a file or a folder, one at a time: images, audio, text or tensors."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from fx2onnx.core.errors import ExportError, InputError, Problem, brief
from fx2onnx.serialization.texts import texts_in

Kind: TypeAlias = Literal["images", "audio", "text", "tensors"]

MOST_SAMPLES = 128  # more add time and no accuracy
SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "images": (
        ".jpg",
        ".jpeg",
        ".jfif",
        ".png",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".webp",
        ".avif",
        ".ppm",
        ".pgm",
    ),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
    "text": (".txt", ".text", ".raw", ".md", ".rst", ".jsonl", ".ndjson", ".json", ".csv", ".tsv"),
    "tensors": (".npy", ".npz", ".pt", ".pth", ".safetensors"),
}
_CHARACTERS_PER_SAMPLE = 1000


@dataclass(frozen=True)
class SampleFiles:
    """A file, or a folder with its subfolders. Only the command brings a reader of tensors."""

    path: Path
    read_tensors: Callable[[Path], Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", self.path.expanduser())
        if not os.path.exists(self.path):
            remedy = f"Give a file or a folder, from {Path.cwd()}, or in Python a list of samples."
            raise InputError.of(
                Problem(f"The calibration data {brief(self.path)} does not exist", None, remedy)
            )

    def find(self, *kinds: Kind) -> tuple[Kind, list[Path]]:
        """The first of these kinds that there are files of, and those files. Labels and such are left."""
        kinds = tuple(kind for kind in kinds if kind != "tensors" or self.read_tensors)
        files = sorted(_files_in(self.path)) if self.path.is_dir() else [self.path]
        for kind in kinds:
            if found := [file for file in files if file.suffix.lower() in SUFFIXES[kind]]:
                return kind, found if kind == "text" else spread(found)
        present = [kind for kind, known in SUFFIXES.items() if any(x.suffix.lower() in known for x in files)]
        if not present and self.path.is_file():
            return kinds[0], files
        what = f"{self.path} holds no {' or '.join(kinds)}" + (
            f", but {' and '.join(present)}" if present else ""
        )
        raise InputError.of(Problem(what, None, f"Give files that end in {', '.join(SUFFIXES[kinds[0]])}."))

    def read(self, *kinds: Kind, sampling_rate: int | None = None) -> Iterator[Any]:
        """The samples of the first of these kinds that is there, or else what each file of tensors holds."""
        found, files = self.find(*kinds, "tensors")
        if found == "text":
            yield from _passages(self.path, files)
        elif found == "tensors":
            assert self.read_tensors is not None
            yield from map(self.read_tensors, files)
        else:
            yield from (read_image(x) if found == "images" else read_audio(x, sampling_rate) for x in files)


def spread(items: Any, most: int = MOST_SAMPLES) -> Any:
    """At most so many of the items, from all over, since they are often sorted by class."""
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


def read_image(path: Path) -> Any:
    """The image in RGB, upright."""
    with _reading(path, "pillow"):
        from PIL import Image, ImageOps

        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")


def read_audio(path: Path, rate: int | None) -> np.ndarray:
    """The recording in one channel, at this sampling rate or else its own."""
    with _reading(path, "soundfile"):
        import soundfile

        with soundfile.SoundFile(path) as file:  # speech models take half a minute at most
            own_rate, channels = file.samplerate, file.read(30 * file.samplerate, "float32", always_2d=True)
        if not len(channels):
            raise ValueError("it is empty")
    samples = channels.mean(1)
    if rate in (None, own_rate):
        return samples
    count = max(1, round(len(samples) * rate / own_rate))
    return (np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)).astype(np.float32)


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _passages(path: Path, files: list[Path]) -> Iterator[str]:
    """Each text. Of more than `MOST_SAMPLES`, so many runs of texts, from all over."""

    def texts() -> Iterator[str]:
        for file in files:
            with _reading(file):
                yield from texts_in(file)

    if not (total := sum(1 for _ in texts())):
        raise InputError.of(Problem(f"{path} holds no text", None, "Give a text on each line."))
    stride, passage = -(-total // MOST_SAMPLES), ""
    for number, text in enumerate(texts(), 1):
        if len(passage) < _CHARACTERS_PER_SAMPLE:
            passage = f"{passage}\n{text}" if passage else text
        if number % stride == 0 or number == total:
            yield passage
            passage = ""


@contextmanager
def _reading(path: Path, package: str = "") -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except ImportError as error:
        what = f"Reading {path} needs {package}, which cannot be imported: {error}"
        raise ExportError.of(Problem(what, None, f"Install it with `pip install {package}`.")) from None
    except UnicodeError:
        raise InputError.of(Problem(f"{path} is not text in UTF-8", None, "Save it as UTF-8.")) from None
    except Exception as error:
        what = f"Cannot read the calibration file {path}: {brief(error)}"
        raise InputError.of(Problem(what, None, "Repair it, or leave it out.")) from error
