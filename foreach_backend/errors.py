"""The two ways fusion can be declined. Neither reaches the user as an exception."""


class Unfusable(Exception):
    """A call must run as plain PyTorch. The message is the reason shown in reports."""

    def __init__(self, reason: str, refused: bool = False) -> None:
        super().__init__(reason)
        self.refused = refused  # PyTorch itself raises


class BuildError(Exception):
    """Native code could not be built or loaded. The message names the remedy."""
