"""PEFT adapters, which are merged into their base model before it is exported."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from fx2onnx.integrations.huggingface.extras import import_extra
from fx2onnx.integrations.huggingface.repository import ADAPTER_SETTINGS, Repository, bad_model

_TASKS = {
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "feature-extraction",
}
# The last layer of a classifier, by the names that transformers gives it.
_HEADS = (".classifier.weight", ".classifier.out_proj.weight", ".score.weight")
_MERGE_IT = "Merge it yourself, with peft's merge_and_unload, and export what save_pretrained then writes."


class Adapter:
    """An adapter's repository, with that of the model which it was trained on."""

    def __init__(self, repository: Repository) -> None:
        self._peft, self.repository = import_extra("peft"), repository
        folder = repository.fetch(["adapter_model.safetensors", "adapter_model.bin"])
        if not any(folder.glob("adapter_model.*")):
            raise bad_model(f"{repository.name} has no adapter_model.safetensors", "Save the adapter again.")
        with repository.loading("the adapter"):
            self._settings = self._peft.PeftConfig.from_pretrained(str(folder))
            self._weights: dict[str, Tensor] = self._peft.load_peft_weights(str(folder), device="cpu")
        if self._settings.is_prompt_learning:
            what = f"{repository.name} adds tokens to the prompt, and has no weights to merge"
            raise bad_model(what, "Pass the PeftModel and example inputs to fx2onnx.export.")
        if not (base := self._settings.base_model_name_or_path):
            what = f"The adapter {repository.name} does not name its base model"
            raise bad_model(what, f"Set base_model_name_or_path in its {ADAPTER_SETTINGS}.")
        self.base = repository.base(base, self._settings.revision)

    @property
    def task(self) -> str | None:
        """The task that the adapter was trained for, if it says."""
        kind = self._settings.task_type
        return _TASKS.get(getattr(kind, "value", kind))

    def configure(self, config: PreTrainedConfig) -> None:
        """Gives the base model's configuration the class and the number of labels of the adapted model."""
        if name := (self._settings.auto_mapping or {}).get("base_model_class"):
            config.architectures = [name]
        for key, weight in self._weights.items():
            if key.endswith(_HEADS) and len(weight) != config.num_labels:
                config.num_labels = len(weight)

    def supplies(self, name: str) -> bool:
        """Whether the adapter holds this weight of the base model whole, as it does a new head."""
        return any(key.endswith(f".{name}") for key in self._weights)

    def merged_into(self, model: Any) -> Any:
        """The model with the adapter in its weights. Refuses an adapter that does not fit it entirely."""
        folder = str(self.repository.folder)
        with self.repository.loading("the adapter"):
            self._resize_embeddings(model)
            renames = getattr(model, "_checkpoint_conversion_mapping", None)
            adapted = self._peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
            # Loaded again, as only this call tells of the weights that found no place.
            found = adapted.load_adapter(folder, "default", torch_device="cpu", key_mapping=renames)
        if stray := [*found.unexpected_keys, *found.missing_keys]:
            what = f"{self.repository.name} does not fit {type(model).__name__}, at {stray[0]}"
            raise bad_model(what, "Check its base model, and that the task is the one it was trained for.")
        try:
            return adapted.merge_and_unload(safe_merge=True)
        except Exception as error:
            raise bad_model(f"{self.repository.name} cannot be merged: {error}", _MERGE_IT) from error

    def _resize_embeddings(self, model: Any) -> None:
        """Makes room for tokens that were added in training, with which peft saves the whole table."""
        if model.main_input_name != "input_ids":
            return
        table = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is table)
        for key, weight in self._weights.items():
            is_table = key.endswith((f".{name}.weight", f".{name}.base_layer.weight"))
            if is_table and len(weight) != len(table.weight):
                table = model.resize_token_embeddings(len(weight), mean_resizing=False)
