"""Serves GPT-2 and Llama-family checkpoints with jaxkern. `generate.py` is its command line."""


class InputError(Exception):
    """A checkpoint or a prompt that cannot be served. The message is meant for the user."""
