"""`hf:` sources: one graph of a pretrained model, for the commands that take a single graph."""

import inspect
from functools import partial
from typing import TYPE_CHECKING

from fx2onnx.cli.loading.options import SourceOptions
from fx2onnx.cli.loading.problems import bad_input
from fx2onnx.cli.loading.source import LoadedSource
from fx2onnx.core.signature import Call
from fx2onnx.integrations.huggingface.extras import import_extra
from fx2onnx.integrations.pretrained import plan_folder

if TYPE_CHECKING:
    from fx2onnx.integrations.transformers.request import PretrainedRequest


def request_of(options: SourceOptions) -> "PretrainedRequest":
    """The options as a request for a pretrained model. Refuses those that do not apply to one."""
    inapplicable: dict[str, object] = {
        "--arg": options.arguments,
        "--weights": options.weights,
        "--train": options.train,
    }
    inapplicable |= {"--weights-key": options.weights_key, "--allow-pickle": options.allow_pickle}
    if given := next((flag for flag, value in inapplicable.items() if value), None):
        remedy = "Save the model that you want with save_pretrained, and give hf:ITS_FOLDER."
        raise bad_input(f"{given} does not apply to an hf: source", remedy)
    import_extra("transformers")
    from fx2onnx.integrations.transformers.request import PretrainedRequest

    return PretrainedRequest(
        options.source.removeprefix("hf:"),
        options.task,
        options.dtype or "float32",
        options.revision,
        options.last_token_logits,
        options.trust_remote_code,
    )


def load_hub(options: SourceOptions, may_stream: bool) -> LoadedSource:
    """The component that `--part` chooses with its example, or the whole model if inputs are given."""
    request = request_of(options)
    if options.input_specs or options.input_files:
        from fx2onnx.integrations.transformers.planning import load_whole

        pretrained = load_whole(request, may_stream)
        signature = inspect.signature(pretrained.model.forward)
        return LoadedSource(pretrained.model, signature, checkpoint=pretrained.checkpoint)

    plan = plan_folder(request, may_stream=may_stream)
    parts = {part.name: part for part in plan.components}
    if len(parts) == 1 and options.part:
        raise bad_input(
            f"{options.source} is one graph, so it has no {options.part} part", "Leave --part out."
        )
    if len(parts) > 1 and options.part not in parts:
        remedy = f"Choose one with {' or '.join(f'--part {name}' for name in parts)}, or export a folder."
        raise bad_input(f"{options.source} is {len(parts)} graphs", remedy)
    part = parts[options.part or next(iter(parts))]
    arguments, dynamic_shapes = part.example
    signature = inspect.signature(part.function)
    calls = plan.calibration_calls and partial(plan.calibration_calls, part)
    return LoadedSource(
        part.function,
        signature,
        Call((), arguments),
        dynamic_shapes,
        part.checkpoint,
        calibration_calls=calls,
    )
