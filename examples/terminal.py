"""Lets the scripts print any text under any locale."""

import io
import sys


def replace_what_cannot_be_encoded() -> None:
    """A character that the terminal's encoding lacks prints as `?`, and does not end the run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
