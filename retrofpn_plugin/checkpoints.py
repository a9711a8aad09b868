"""Reads and writes checkpoints, and maps the state dict keys of the authors' release to ours."""

import functools
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .retro import RetroFPN
from .utils.atomic import stage_output, write_buffered
from .utils.errors import InputError

# Maps a layer name in the authors' `rt<l>` to its name in `RetroFPN.stages[l - 1]`.
AUTHORS_STAGE_LAYERS = {
    "mlp_bottleneck.0": "reduce",
    "mlp_bottleneck.1": "attention.bottleneck.norm",
    "mlp_bottleneck.3": "attention.bottleneck.mix",
    "gav.linear_q": "attention.query",
    "gav.linear_k": "attention.key",
    "gav.linear_v": "attention.value",
    "gav.linear_p.0": "attention.position.hidden",
    "gav.linear_p.1": "attention.position.norm",
    "gav.linear_p.3": "attention.position.terms",
    "mlp_out.0": "merge.attended_norm",
    "mlp_out.2": "merge.context",
    "mlp_out.3": "merge.context_norm",
    "linear_info_curr": "own",
    "mlp_gate.0": "merge.gate_norm",
    "mlp_gate.1": "merge.gate",
}
# The authors' `cls<l>` is (ReLU, linear) or (norm, ReLU, linear).
_CLASSIFIER_LAYERS = {"0": "norm", "1": "linear", "2": "linear"}
_HEAD_KEY_PATTERN = re.compile(r"(?:module\.)?(rt|cls)(\d+)\.(.+)\.(\w+)")


def load_authors_head(head: RetroFPN, state_dict: Mapping[str, Tensor]) -> None:
    """Load head weights that were saved by the authors' release.

    Args:
        head: Head to load into, built with the level count, `channels`, `heads` and `norm_classifier` of the weights.
        state_dict: Contains the `rt<l>.*` and `cls<l>.*` tensors, where l is 1 for the finest level, with or without
            the prefix `module.`. Other keys, such as the backbone's, are ignored.

    Raises:
        InputError: A head key is missing or unexpected, or a tensor has the wrong shape or a non-finite value.
            `head` is then unchanged.
    """
    expected_state = head.state_dict()
    converted_state = {"format_version": head.format_version}
    mismatched_keys = []
    for source_key, value in state_dict.items():
        key = _convert_authors_key(source_key)
        if key is None:
            continue
        converted_state[key] = value.flatten(1) if value.ndim > 2 else value  # A 1x1 convolution is a linear layer.
        if key not in expected_state or expected_state[key].shape != converted_state[key].shape:
            mismatched_keys.append(source_key)
    missing_keys = sorted(expected_state.keys() - converted_state.keys())
    if mismatched_keys or missing_keys:
        raise InputError(
            "state_dict does not match the head. Build it with the same in_channels, channels, heads and "
            f"norm_classifier. Unexpected keys or shapes: {', '.join(mismatched_keys) or 'none'}. "
            f"Missing keys: {', '.join(missing_keys) or 'none'}."
        )
    check_finite_weights({key: value for key, value in state_dict.items() if is_authors_head_key(key)}, "state_dict")
    head.load_state_dict(converted_state)


def find_non_finite_keys(state_dict: Mapping[str, Any]) -> list[str]:
    """Return the keys of the tensors in `state_dict` that contain NaN or infinity."""
    return [key for key, value in state_dict.items() if isinstance(value, Tensor) and not value.isfinite().all()]


def check_finite_weights(state_dict: Mapping[str, Any], source: object) -> None:
    """Raise `InputError`, naming `source`, if a parameter or buffer in `state_dict` contains NaN or infinity."""
    if keys := find_non_finite_keys(state_dict):
        raise InputError(
            f"{source} has non-finite weights (NaN or infinity) in {len(keys)} of {len(state_dict)} tensors, first in "
            f"{keys[0]}. Its training diverged: use an earlier checkpoint, or train with a lower learning rate."
        )


def is_authors_head_key(key: str) -> bool:
    """Return whether `key` belongs to the head in a state dict of the authors' release."""
    return _HEAD_KEY_PATTERN.fullmatch(key) is not None


def _convert_authors_key(key: str) -> str | None:
    """Return the `RetroFPN` key for a head key of the authors' release, or None for any other key."""
    match = _HEAD_KEY_PATTERN.fullmatch(key)
    if match is None:
        return None
    prefix, level_number, layer_name, tensor_name = match.groups()
    container, layer_names = ("stages", AUTHORS_STAGE_LAYERS) if prefix == "rt" else ("classifiers", _CLASSIFIER_LAYERS)
    return f"{container}.{int(level_number) - 1}.{layer_names.get(layer_name)}.{tensor_name}"


def read_weights(path: Path) -> tuple[dict[str, Tensor], int]:
    """Read the tensors of a checkpoint without executing code from it.

    torch's `weights_only=True` would reject Pointcept's checkpoints for their NumPy scalars, and the authors'
    for a pickled scheduler. Here such objects are replaced with placeholders, and need not be importable.

    Args:
        path: A file from `torch.save` that contains a state dict, directly or under the key `state_dict`.

    Returns:
        The state dict, on the CPU and without DDP's `module.` prefix, and the epoch, or 0 if none is stored.

    Raises:
        InputError: The file is unreadable, is a TorchScript archive, contains no state dict, or has non-finite weights.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load would pass such an archive to torch.jit.load, which can execute its code.
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript archive")
        checkpoint = torch.load(path, "cpu", pickle_module=_TENSOR_PICKLE_MODULE, weights_only=False)
    except Exception as error:  # A corrupt pickle can raise any exception type.
        raise InputError(f"Cannot read {path} as a checkpoint: {error}. Check that it is not truncated.") from error
    state = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not (isinstance(state, dict) and state and all(isinstance(value, Tensor) for value in state.values())):
        raise InputError(f"{path} contains no state_dict of tensors. Pass a checkpoint that was saved by training.")
    state = {key.removeprefix("module."): value for key, value in state.items()}
    check_finite_weights(state, path)
    epoch = checkpoint.get("epoch")
    return state, epoch if isinstance(epoch, int) else 0


def write_checkpoint(path: Path, **content: Any) -> None:
    """Atomically write the dict `content` to `path` with `torch.save`."""
    with stage_output(path, overwrite=True) as temporary_path:
        write_buffered(temporary_path, functools.partial(torch.save, content))


class _Placeholder:
    """Replaces a pickled class, function or object that is not part of a tensor. All its methods are no-ops."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = __init__


class _TensorUnpickler(pickle.Unpickler):
    """Resolves only the globals that a state dict requires."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # Return a new object from each call, because a pickle can set attributes on the object that it receives.
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_parameter"):
            return lambda *args: getattr(torch._utils, name)(*args)
        return type("Placeholder", (_Placeholder,), {})


_TENSOR_PICKLE_MODULE = SimpleNamespace(__name__="tensors_only", Unpickler=_TensorUnpickler)
