"""The Python side of the recorder in csrc/runtime, which serves `fuse()` blocks. The passes build on it too."""
