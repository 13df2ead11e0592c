"""`hf:` sources: one graph of a transformers model, for the commands that take a single graph."""

from typing import TYPE_CHECKING

from fx2onnx.cli.loading.options import SourceOptions
from fx2onnx.cli.loading.problems import bad_input
from fx2onnx.cli.loading.source import LoadedSource
from fx2onnx.core.signature import Call
from fx2onnx.integrations.transformers import require_transformers

if TYPE_CHECKING:
    from fx2onnx.integrations.transformers.request import PretrainedRequest


def request_of(options: SourceOptions) -> "PretrainedRequest":
    """The options as a request for a pretrained model. Refuses those that do not apply to one."""
    inapplicable = {"--arg": options.arguments, "--weights": options.weights, "--train": options.train}
    if given := next((flag for flag, value in inapplicable.items() if value), None):
        remedy = "Save the model that you want with save_pretrained, and give hf:ITS_FOLDER."
        raise bad_input(f"{given} does not apply to an hf: source", remedy)
    require_transformers()
    from fx2onnx.integrations.transformers.request import PretrainedRequest

    return PretrainedRequest(
        options.source.removeprefix("hf:"),
        options.task,
        options.dtype or "float32",
        options.revision,
        options.last_token_logits,
        options.trust_remote_code,
    )


def load_hub(options: SourceOptions) -> LoadedSource:
    """The graph that `--part` chooses with its example, or the whole model if inputs are given."""
    request = request_of(options)
    from fx2onnx.integrations.transformers.graphs import DECODER, ENCODER, MODEL, graphs_of
    from fx2onnx.integrations.transformers.loading import load_pretrained

    pretrained = load_pretrained(request)
    source = LoadedSource.of(pretrained.model)
    if options.input_specs or options.input_files:
        return source
    graphs = graphs_of(pretrained, request.last_token_logits)
    name = {None: MODEL, "encoder": ENCODER, "decoder": DECODER}[options.part]
    if name not in graphs and options.part:
        raise bad_input(
            f"{options.source} is one graph, so it has no {options.part} part", "Leave --part out."
        )
    if name not in graphs:
        remedy = "Choose one with --part encoder or --part decoder, or export both to a folder."
        raise bad_input(f"{options.source} is two graphs", remedy)
    function, (arguments, dynamic_shapes) = graphs[name]
    return LoadedSource(function, source.signature, Call((), arguments), dynamic_shapes)
