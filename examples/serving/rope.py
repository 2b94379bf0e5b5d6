"""The frequencies that a config's `rope_parameters` call for."""

import math

import numpy as np

from serving import InputError
from serving.settings import Settings, choice, number


def _llama3(rope: Settings, frequencies: np.ndarray) -> np.ndarray:
    """High frequencies stay, and those that rotate little in the original context are scaled."""
    rotations = frequencies * number(rope, "original_max_position_embeddings") / (2 * np.pi)
    low, high = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    if low > high:
        raise InputError(
            f"low_freq_factor in config.json exceeds high_freq_factor: {low} and {high}"
        )
    return frequencies * np.interp(rotations, (low, high), (1 / number(rope, "factor"), 1))


def _yarn(rope: Settings, frequencies: np.ndarray, positions: int) -> tuple[np.ndarray, float]:
    """Like Llama 3's, but the ramp is linear in a frequency's index."""
    original, pairs = number(rope, "original_max_position_embeddings"), len(frequencies)
    given = {key: value for key, value in rope.items() if value}
    given = {"factor": positions / original, "beta_fast": 32, "beta_slow": 1} | given
    factor = number(given, "factor")

    rotations = np.array([number(given, "beta_fast"), number(given, "beta_slow")])
    first, last = pairs * np.log(original / (2 * np.pi * rotations)) / np.log(rope["rope_theta"])
    if rope.get("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)

    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("attention_factor") is not None:
        gain = number(rope, "attention_factor")
    elif "mscale" in given and "mscale_all_dim" in given:
        gain = (1 + growth * number(rope, "mscale")) / (1 + growth * number(rope, "mscale_all_dim"))
    else:
        gain = 1 + growth
    return frequencies * (1 - slowed + slowed / factor), gain


def read_rope(settings: Settings, head_size: int) -> tuple[np.ndarray, float]:
    """The frequencies, and the attention factor, which multiplies both queries and keys."""
    rope = settings["rope_parameters"]
    if any(isinstance(value, dict) for value in rope.values()):
        raise InputError("unsupported architecture: rope_parameters are given for each layer type")
    choice("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1])
    kind = choice("rope_type", rope.get("rope_type"), ["default", "linear", "llama3", "yarn"])
    frequencies = number(rope, "rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "yarn":
        return _yarn(rope, frequencies, settings["max_position_embeddings"])
    if kind == "llama3":
        return _llama3(rope, frequencies), 1
    return frequencies / (number(rope, "factor") if kind == "linear" else 1), 1
