"""The body of a kernel: its instructions, how they are written, and how they are checked."""
