"""Device selection and capabilities."""

import torch


def get_default_device() -> torch.device:
    """Return the CUDA device if one is available, and the CPU otherwise."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_widest_float_dtype(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on Apple's MPS, which has no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def get_accumulation_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Return float64 if it is among `dtypes`, and float32 otherwise."""
    return torch.float64 if torch.float64 in dtypes else torch.float32
