"""Options that several commands take. A command asks for a group by using its class as an annotation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fx2onnx.core.errors import InputError

if TYPE_CHECKING:
    from fx2onnx.passes.quantization.settings import Quantization
    from fx2onnx.serialization.samples import SampleFiles

# Spelt out, since importing the targets would slow down --help. A test holds it to `TARGETS`.
TARGET_NAMES = "portable, onnxruntime, openvino, tensorrt, web or tract"
TargetName = Annotated[
    str, Option("--target", metavar="TARGET", help=f"The runtime that the file is for: {TARGET_NAMES}.")
]


@dataclass(frozen=True)
class GraphOptions:
    """What kind of graph to build."""

    opset: Annotated[
        int | None,
        Option("--opset", metavar="N", help="The ONNX opset, 11 to 23. By default, that of the target."),
    ] = None
    target: TargetName = "portable"
    state_as_inputs: Annotated[
        bool,
        Option("--state-as-inputs", help="Make the buffers that forward updates inputs as well as outputs."),
    ] = False
    native_dtypes: Annotated[
        bool,
        Option("--native-dtypes", help="Keep dtypes that ONNX Runtime's CPU provider has no kernel for."),
    ] = False

    def keywords(self) -> dict[str, Any]:
        """The options as keyword arguments of `fx2onnx.export`."""
        return {
            "opset_version": self.opset,
            "target": self.target,
            "state_as_inputs": self.state_as_inputs,
            "native_dtypes": self.native_dtypes,
        }


@dataclass(frozen=True)
class QuantizationOptions:
    """Whether and how to quantize."""

    quantize: Annotated[
        str | None, Option("--quantize", metavar="PRECISION", help="Quantize to int8, int4 or float16.")
    ] = None
    calibration: Annotated[
        str | None,
        Option(
            "--calibration",
            metavar="PATH",
            help="A file or folder of images, audio, text or tensors to quantize by.",
        ),
    ] = None
    pixels: Annotated[
        str | None,
        Option(
            "--pixels",
            metavar="SCALING",
            help="How your own model takes those images: imagenet, unit, signed or bytes.",
        ),
    ] = None
    scheme: Annotated[
        str | None,
        Option(
            "--scheme",
            metavar="NAME",
            help="For int8: weights, static or dynamic. By default, what suits the model.",
        ),
    ] = None
    block_size: Annotated[
        int | None, Option("--block-size", metavar="N", help="How many weights share a scale.")
    ] = None
    max_error: Annotated[
        float | None,
        Option("--max-error", metavar="E", help="Keep layers wider until the error is this small."),
    ] = None
    max_size: Annotated[
        float | None,
        Option("--max-size", metavar="MB", help="Keep the layers that hurt wider, up to this size."),
    ] = None
    keep: Annotated[
        list[str] | None,
        Option("--keep", metavar="MODULE", help="A module not to quantize. May hold a *. Repeatable."),
    ] = None

    def files(self) -> "SampleFiles | None":
        """What `--calibration` names."""
        if self.calibration is None:
            return None
        from fx2onnx.cli.loading.calibration import sample_files

        return sample_files(self.calibration)

    def settings(self) -> "Quantization | None":
        """The options as the argument `quantize`."""
        if self.quantize is None:
            if given := next((name for name, value in vars(self).items() if value not in (None, [])), None):
                raise InputError(
                    f"--{given.replace('_', '-')} is for quantization. Add --quantize int8 or int4."
                )
            return None
        from fx2onnx.passes.quantization.settings import Quantization

        size = self.max_size and self.max_size * 1e6
        return Quantization(
            self.quantize, self.scheme or "auto", self.block_size, self.max_error, size, self.keep or ()
        )


AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Intermediates = Annotated[
    list[str] | None,
    Option(
        "--intermediate",
        metavar="MODULE[:STEP]",
        help="An inner value to add as an output, as `fx2onnx explain` names it. Repeatable.",
    ),
]
