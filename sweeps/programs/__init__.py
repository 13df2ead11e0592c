"""A differential fuzzer over Python: random programs, exported and compared with eager."""
