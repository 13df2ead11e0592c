"""The options that name a model, its weights and its inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option


@dataclass(frozen=True)
class SourceOptions:
    """A model and its example inputs, as the command line gives them. `prepared.load` loads them."""

    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A saved model (TorchScript, .pt2 or pickled), file.py:name, "
            " package.module:name, hf:ID, timm:NAME or torchvision:NAME. "
            "A name is that of a module, a class, or a function that returns a module.",
        ),
    ]
    arguments: Annotated[
        list[str] | None,
        Option(
            "--arg",
            metavar="[NAME=]LITERAL",
            help="An argument for the class or function, such as 3 or bias=False. Repeatable.",
        ),
    ] = None
    weights: Annotated[
        Path | None,
        Option(
            "--weights",
            metavar="FILE",
            help="Safetensors, their shards' index or folder, or a checkpoint of torch.save.",
        ),
    ] = None
    input_specs: Annotated[
        list[str] | None,
        Option(
            "--input",
            metavar="NAME=DTYPE[SIZES]",
            help="An input of forward, such as 'x=float32[batch=2,3,224,224]'. "
            "A named size stays dynamic. Repeatable.",
        ),
    ] = None
    input_files: Annotated[
        list[Path] | None,
        Option(
            "--inputs",
            metavar="FILE",
            help="The inputs of one call, as .npz, .npy, .safetensors or .pt. "
            "Repeatable: what differs between the files stays dynamic.",
        ),
    ] = None
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16", "float64"] | None,
        Option("--dtype", help="Convert the model and its floating-point inputs."),
    ] = None
    train: Annotated[bool, Option("--train", help="Use training mode, not eval mode.")] = False
    task: Annotated[
        str | None,
        Option("--task", metavar="TASK", help="For hf: what to compute, if not what the configuration says."),
    ] = None
    revision: Annotated[
        str | None, Option("--revision", metavar="NAME", help="For hf: a branch, tag or commit.")
    ] = None
    part: Annotated[
        str | None,
        Option("--part", metavar="NAME", help="For hf: which of several graphs, such as encoder or decoder."),
    ] = None
    last_token_logits: Annotated[
        bool, Option("--last-token-logits", help="For hf: compute logits for the last token only.")
    ] = False
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="For hf: run the Python code that comes with the model.")
    ] = False
    weights_key: Annotated[
        str | None,
        Option("--weights-key", metavar="NAME", help="The part of a checkpoint to take, such as model_ema."),
    ] = None
    allow_pickle: Annotated[
        bool, Option("--allow-pickle", help="Unpickle any object in the files given, which can run any code.")
    ] = False

    @property
    def is_from_hub(self) -> bool:
        """Whether the source is a transformers model, given as `hf:ID` or `hf:FOLDER`."""
        return self.source.startswith("hf:")

    @property
    def files(self) -> list[Path]:
        """The files that these options may name."""
        code = self.source.rpartition(":")[0]
        return [Path(file) for file in (self.source, code, self.weights, *(self.input_files or ())) if file]
