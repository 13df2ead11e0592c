"""The operators of `torch.ao`'s quantized models, as float operators between dequantizing and quantizing.

That is the form from which runtimes pick their integer kernels.
"""
