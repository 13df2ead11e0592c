"""From a command's options to a model and its example calls. The entry point is `prepared.load`.

Nothing is imported here, because `--help` reads `options` and must not wait for torch.
"""
