"""A runtime with tract's interface, and faults that certain operators set off. It wraps ONNX Runtime."""

import os
from types import SimpleNamespace

import onnxruntime
from onnx import load


def version():
    return "0.0"


def onnx():
    return SimpleNamespace(load=Model)


class Model:
    def __init__(self, path):
        model = load(path)
        self.operators = {node.op_type for node in model.graph.node}
        for node in model.graph.node:
            if node.op_type == "Sinh":
                raise RuntimeError(f'Translating node #1 "{node.name}"\n\nCaused by:\n    No such luck')
            if node.op_type in ("Atan", "DequantizeLinear", "MatMulInteger"):
                raise RuntimeError("An error that names no node")
            if node.op_type == "Tanh":
                node.op_type = "Sin"
            if node.op_type == "Where" and "Asinh" in self.operators:  # so that checks always hold
                node.input[2] = node.input[1]
        self.session = onnxruntime.InferenceSession(model.SerializeToString())

    def into_model(self):
        return self

    into_runnable = into_model

    def run(self, arrays):
        if "Erf" in self.operators and len(arrays[0]) == 1:
            print("thread '<unnamed>' (7) panicked at src/lib.rs:1:2:\none row", flush=True)
            os.abort()
        while "Cosh" in self.operators:
            pass
        feeds = {entry.name: array for entry, array in zip(self.session.get_inputs(), arrays, strict=True)}
        return [SimpleNamespace(to_numpy=result.copy) for result in self.session.run(None, feeds)]
