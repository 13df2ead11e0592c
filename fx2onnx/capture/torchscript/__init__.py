"""TorchScript, traced as the Python that it stands for.

Each method or function is translated from its graph to Python source when it is first called. That source is
traced like any other, so autograph turns its branches and loops into If and Loop, and fails closed.

    interception    has a trace run the translations, on modules whose state is Python's
    translation     a graph as the source of a function
    spellings       the Python for each of TorchScript's built-in operators
    origins         the user's line for each translated line
    nested          the nested tensors of `nn.TransformerEncoder`
    runtime         what translated code calls
"""

from fx2onnx.capture.torchscript.interception import Translations

__all__ = ["Translations"]
