"""Random images and sounds in the layouts that models take, for when no processor makes them.

Each comes with every companion argument that some model wants. The caller drops the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

Inputs = dict[str, Any]
Noise = Callable[..., torch.Tensor]
_AUDIO_SECTIONS = ("audio_config", "encoder_config", "audio_encoder_config")
_AUDIO_WIDTHS = ("num_mel_bins", "input_feat_per_channel", "input_dim", "feature_size")


def images(config: Any, noise: Noise) -> Iterator[Inputs]:
    vision = getattr(config, "vision_config", None) or config
    patch, channels = _number(vision, "patch_size") or 16, _number(vision, "num_channels") or 3
    side = getattr(vision, "image_size", None) or 224 // (2 * patch) * 2 * patch or patch
    sides = tuple(side) if isinstance(side, list | tuple) else (side, side)
    pixels, sizes = noise(1, channels, *sides), {"image_sizes": torch.tensor([sides])}
    yield {"pixel_values": pixels, **sizes}
    for tiles in dict.fromkeys([_number(vision, "num_frames") or 1, 2]):  # or frames of a video
        stack = pixels[:, None].repeat(1, tiles, 1, 1, 1)
        yield {"pixel_values": stack, "pixel_values_videos": stack, **sizes}
    yield from _patches(vision, channels * patch**2, noise)


def sounds(config: Any, noise: Noise) -> Iterator[Inputs]:
    sections = (getattr(config, name, None) for name in _AUDIO_SECTIONS)
    audio = next((each for each in sections if _number(each, *_AUDIO_WIDTHS)), config)
    if width := _number(audio, *_AUDIO_WIDTHS):
        whole = 2 * (_number(audio, "max_source_positions") or 100)
        for frames in dict.fromkeys([_number(audio, "max_length") or whole, whole, 200]):
            mask = torch.ones(1, frames, dtype=torch.long)
            masks = {"input_features_mask": mask, "feature_attention_mask": mask}
            yield {"input_features": noise(1, width, frames), **masks}
            by_frame = noise(1, frames, width)
            yield {"input_features": by_frame, "input_values": by_frame, **masks}
    yield {"input_values": noise(1, 4000)}
    yield {"input_values": noise(1, 1, 4000)}


def _patches(vision: Any, width: int, noise: Noise) -> Iterator[Inputs]:
    """Give an image that is already cut into a square of patches."""
    side = 2 * (_number(vision, "spatial_merge_size", "pooling_kernel_size") or 2)
    flat = noise(side**2, width * (_number(vision, "temporal_patch_size") or 1))
    grid = torch.tensor([[1, side, side]])
    yield {"pixel_values": flat, "hidden_states": flat, "image_grid_thw": grid, "grid_thw": grid}
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]
    yield {
        "pixel_values": noise(1, side**2, width),
        "pixel_attention_mask": torch.ones(1, side**2, dtype=torch.long),
        "spatial_shapes": grid[:, 1:],
        "image_position_ids": places,
        "pixel_position_ids": places,
    }


def _number(config: Any, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), None)
