"""A model's files, on the Hugging Face Hub or in a folder, and what to say when they cannot be had."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from fx2onnx.core.errors import ExportError, InputError, Problem

# What runtimes read besides the graphs, under the names that tokenizers and processors give it.
_AUXILIARY_FILES = (
    *("generation_config.json", "*processor_config.json", "chat_template.*", "normalizer.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece*.model", "*.spm", "*.tiktoken"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)


class Repository:
    """A model's files, on the Hub or in a folder. Weights are downloaded only when asked for."""

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool) -> None:
        self.name, self._revision, self.is_trusted = name, revision, trust_remote_code
        self._is_local = Path(name).expanduser().is_dir()
        if not self._is_local and (not name or name[0] in "./~" or Path(name).exists()):
            raise bad_model(
                f"{name!r} is not a folder", "Give a folder from save_pretrained, or an id on the Hub."
            )
        self._patterns = [*_AUXILIARY_FILES, "*.py"] if trust_remote_code else list(_AUXILIARY_FILES)
        self.folder = self.fetch(["config.json", "modules.json", *self._patterns])

    def fetch(self, patterns: Sequence[str]) -> Path:
        """The folder that holds the files that match, once they are downloaded."""
        if self._is_local:
            return Path(self.name).expanduser()
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self._revision, allow_patterns=list(patterns)
                )
            )
        except Exception as error:
            raise bad_model(*self._why_not_fetched(error)) from error

    def has(self, name: str) -> bool:
        """Whether the file is among those fetched so far."""
        return (self.folder / name).is_file()

    def read_json(self, name: str) -> Any:
        """The content of a fetched JSON file."""
        with self.loading(name):
            return json.loads((self.folder / name).read_bytes())

    def auxiliary_files(self) -> list[Path]:
        """The files to copy beside the graphs: the tokenizer's, the processor's and the like."""
        return sorted(
            {path for pattern in self._patterns for path in self.folder.glob(pattern) if path.is_file()}
        )

    def load(self, kind: Any, **settings: Any) -> Any:
        """Calls `kind.from_pretrained`, without ever asking on the terminal whether code may run."""
        source = self.folder if self._is_local else self.name
        return kind.from_pretrained(
            source, revision=self._revision, trust_remote_code=self.is_trusted, **settings
        )

    @contextmanager
    def loading(self, part: str) -> Iterator[None]:
        """Reports any failure in the block as an `InputError` about this part of the model."""
        try:
            yield
        except ExportError:
            raise
        except Exception as error:
            what = f"Cannot load {part} of {self.name}: {type(error).__name__}: {error}"
            raise bad_model(what, "Check that transformers itself loads the model.") from error

    def _why_not_fetched(self, error: Exception) -> tuple[str, str]:
        log_in = "log in with `hf auth login`"
        if isinstance(error, hub_errors.HFValidationError):
            return f"{self.name!r} is neither a folder nor an id on the Hub", "Write an id as owner/name."
        if isinstance(error, hub_errors.GatedRepoError):
            return f"{self.name} is gated", f"Accept its terms on its page of the Hub, and {log_in}."
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self._revision!r}", "Give a branch, a tag or a commit."
        causes = (error, error.__cause__)
        if {getattr(getattr(e, "response", None), "status_code", None) for e in causes} & {401, 403, 404}:
            what = f"{self.name} is not a folder here, and was not found on the Hugging Face Hub"
            return what, f"Check the spelling. If the model is private, {log_in}."
        if isinstance(error, (hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled)):
            what = f"The Hugging Face Hub cannot be reached, and {self.name} is not in its cache here"
            return what, "Check the network and HF_HUB_OFFLINE, or give a folder that holds the model."
        return f"Cannot download {self.name}: {error}", "Check the network and the disk, and try again."


def update_json(path: Path, settings: Mapping[str, Any]) -> None:
    """Sets keys of a JSON file, which is made if it is absent."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps({**content, **settings}, indent=2) + "\n")


def bad_model(what: str, remedy: str) -> InputError:
    """An `InputError` with a cause and a remedy."""
    return InputError.of(Problem(what, None, remedy))
