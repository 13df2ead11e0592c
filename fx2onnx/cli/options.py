"""Options that several commands take. A command asks for a group by using its class as an annotation."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option


@dataclass(frozen=True)
class GraphOptions:
    """What kind of graph to build."""

    opset: Annotated[
        int | None,
        Option("--opset", metavar="N", help="The ONNX opset, 11 to 23. By default, that of the target."),
    ] = None
    target: Annotated[
        str,
        Option(
            "--target",
            metavar="TARGET",
            help="'portable' uses standard operators only; 'onnxruntime' may use that runtime's own.",
        ),
    ] = "portable"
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


AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Intermediates = Annotated[
    list[str] | None,
    Option(
        "--intermediate",
        metavar="MODULE[:STEP]",
        help="An inner value to add as an output, as `fx2onnx explain` names it. Repeatable.",
    ),
]
