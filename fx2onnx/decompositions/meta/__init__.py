"""Meta functions that hold at every size, where torch's specialize or are slow."""
