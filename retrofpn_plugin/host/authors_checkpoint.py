"""Conversion of the authors' Point Transformer V2 weights to the key names of `RetroFPNSegmentor`."""

import re
from collections.abc import Mapping

from torch import Tensor

from ..checkpoints import is_authors_head_key, load_authors_head
from ..retro import RetroFPN
from ..utils.errors import InputError

# The host's PTv2 has the same key names as the authors' copy of it.
_BACKBONE_KEY = re.compile(
    r"patch_embed\.(proj|blocks)\..+|(enc_stages\.\d+\.(down|blocks)|dec_stages\.\d+\.(up|blocks))\..+"
)


def convert_authors_state_dict(state_dict: Mapping[str, Tensor], source_name: str) -> dict[str, Tensor]:
    """Convert the authors' PTv2 backbone and Retro-FPN head.

    Args:
        state_dict: The authors' weights, without DistributedDataParallel's prefix.
        source_name: The checkpoint's name for error messages.

    Returns:
        A state dict with `backbone.` and `retro.` keys.

    Raises:
        InputError: A key is unexpected, or the backbone or a head weight is missing.
    """
    backbone_state = {f"backbone.{key}": value for key, value in state_dict.items() if _BACKBONE_KEY.fullmatch(key)}
    unexpected_keys = [key for key in state_dict if not (_BACKBONE_KEY.fullmatch(key) or is_authors_head_key(key))]
    if unexpected_keys:
        raise InputError(
            f"{source_name} is not the authors' PTv2 model. Unexpected keys: {', '.join(unexpected_keys)}."
        )
    level_count = sum(key.endswith(".linear_info_curr.weight") for key in state_dict)
    try:
        in_channels = [state_dict[f"rt{level + 1}.linear_info_curr.weight"].shape[1] for level in range(level_count)]
        num_classes, channels = state_dict["cls1.1.weight"].shape
        head_count = len(state_dict["rt1.gav.linear_p.3.bias"]) // 2
    except KeyError as error:
        raise InputError(f"{source_name} is not the authors' PTv2 model. Missing key: {error}.") from error
    if not backbone_state:
        raise InputError(f"{source_name} contains a head but no PTv2 backbone. Load it with load_authors_head.")
    head = RetroFPN(in_channels, num_classes, channels, head_count)
    load_authors_head(head, state_dict)
    return backbone_state | head.state_dict(prefix="retro.")
