"""A model's files, on the Hugging Face Hub or in a folder, and what to say when they cannot be had."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from fx2onnx.core.errors import ExportError, InputError, Problem

PIPELINE_INDEX, ADAPTER_SETTINGS, SENTENCE_MODULES = "model_index.json", "adapter_config.json", "modules.json"
OWN_EXAMPLE = (
    "Give example inputs: to fx2onnx.export with the model, or with --input or --inputs and -o FILE.onnx."
)

# What runtimes read besides the graphs, under the names that tokenizers and processors give it.
_AUXILIARY_FILES = (
    *("generation_config.json", "*processor_config.json", "chat_template.*", "normalizer.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece*.model", "*.spm", "*.tiktoken"),
    *("sentence_bert_config.json", "config_sentence_transformers.json", SENTENCE_MODULES),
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
        self.folder = self.fetch(["config.json", PIPELINE_INDEX, ADAPTER_SETTINGS, *self._patterns])

    def base(self, name: str, revision: str | None) -> "Repository":
        """The repository of the model that this one builds on."""
        try:
            return Repository(name, revision, self.is_trusted)
        except InputError as error:
            raise InputError.of(*error.problems, headline=f"{self.name} needs its base model") from error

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

    def may_have(self, name: str) -> bool:
        """Whether the Hub cannot be reached, and its cache does not say if the model has this file."""
        if self._is_local or self.has(name) or self._is_listed():
            return False
        try:
            huggingface_hub.hf_hub_download(self.name, name, revision=self._revision)
        except hub_errors.LocalEntryNotFoundError:
            return huggingface_hub.try_to_load_from_cache(self.name, name, revision=self._revision) is None
        except (hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError):
            pass  # the cache now notes that there is none
        return False

    def read_json(self, name: str) -> Any:
        """The content of a fetched JSON file."""
        with self.loading(name):
            return json.loads((self.folder / name).read_bytes())

    def copy(self, patterns: Sequence[str], folder: Path) -> None:
        """Copies the fetched files that match, each to the same place in another folder."""
        for path in {path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()}:
            target = folder / path.relative_to(self.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)

    def copy_auxiliary_files(self, folder: Path) -> None:
        """Copies what runtimes read beside the graphs: the tokenizer, the processor and the like."""
        self.copy(self._patterns, folder)

    def load(self, kind: Any, **settings: Any) -> Any:
        """Calls `kind.from_pretrained`, without ever asking on the terminal whether code may run."""
        source = self.folder if self._is_local else self.name
        return kind.from_pretrained(
            source, revision=self._revision, trust_remote_code=self.is_trusted, **settings
        )

    def load_part(self, kind: Any, subfolder: str, **settings: Any) -> Any:
        """Calls `kind.from_pretrained` for one model of a pipeline."""
        source = self.folder if self._is_local else self.name
        return kind.from_pretrained(source, subfolder=subfolder, revision=self._revision, **settings)

    @contextmanager
    def loading(self, part: str) -> Iterator[None]:
        """Reports any failure in the block as an `InputError` about this part of the model."""
        try:
            yield
        except ExportError:
            raise
        except Exception as error:
            what = f"Cannot load {part} of {self.name}: {type(error).__name__}: {error}"
            raise bad_model(what, "Check that its own library loads the model.") from error

    def _is_listed(self) -> bool:
        """Whether the cache holds the list of the model's files. `fetch` then fails for any that it lacks."""
        try:
            huggingface_hub.get_cached_repo_tree(self.name, revision=self._revision)
        except Exception:  # also in releases that keep no such list
            return False
        return True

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
            what = f"The Hugging Face Hub cannot be reached, and its cache here lacks files of {self.name}"
            return what, "Check the network and HF_HUB_OFFLINE, or give a folder that holds the model."
        return f"Cannot download {self.name}: {error}", "Check the network and the disk, and try again."


def update_json(path: Path, settings: Mapping[str, Any]) -> None:
    """Sets keys of a JSON file, which is made if it is absent."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps({**content, **settings}, indent=2) + "\n")


def bad_model(what: str, remedy: str) -> InputError:
    """An `InputError` with a cause and a remedy."""
    return InputError.of(Problem(what, None, remedy))
