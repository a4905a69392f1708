"""Snow, frost, fog and spatter corruptions of uint8 images (B, 3, H, W)."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vitproof.corruptions.filters import apply_gaussian_filter, apply_motion_filter, quantize_to_uint8, zoom_center
from vitproof.corruptions.frost import FROST_TEXTURE_PARAMETERS, render_frost_texture
from vitproof.corruptions.rng import BatchRng

_WATER_COLOR = (175, 238, 238)
_MUD_COLOR = (63, 42, 20)
_EMBOSS_KERNEL = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], np.float32)


def add_snow(
    images: Tensor,
    rng: BatchRng,
    mean: float,
    std: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    image_weight: float,
) -> Tensor:
    """Whiten the images by `1 - image_weight`, and add a snow layer and its rotation by 180 degrees.

    The layer is normal noise of `mean` and `std`, magnified by `zoom`, zeroed below `threshold`, and passed through a
    motion filter of `radius` and `sigma`.
    """
    noise = zoom_center(rng.sample_normal(1, *images.shape[2:]).mul_(std).add_(mean), zoom)
    degrees = rng.sample_host_uniform(-135, -45)
    snow_layer = apply_motion_filter(F.threshold(noise, threshold, 0).clamp_(max=1), radius, sigma, degrees)
    images = images.float()
    red, green, blue = images.split(1, dim=1)
    gray = (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    whitened = images.maximum(1.5 * gray + 127.5).lerp_(images, image_weight)
    return whitened.add_(snow_layer + snow_layer.flip(2, 3), alpha=255)


def add_frost(
    images: Tensor,
    rng: BatchRng,
    image_weight: float,
    frost_weight: float,
    scale: float,
    textures: Sequence[Tensor] | None = None,
) -> Tensor:
    """Return `image_weight * images + frost_weight * crops`, with random crops of textures resized by `scale`.

    `textures` are uint8 (3, h, w), and default to the generated ones.
    """
    height, width = images.shape[2:]
    crops = []
    for index_fraction, top_fraction, left_fraction in rng.sample_host_uniform(0, 1, 3):
        if textures is None:
            parameters = FROST_TEXTURE_PARAMETERS[int(index_fraction * len(FROST_TEXTURE_PARAMETERS))]
            texture = render_frost_texture(parameters)
        else:
            texture = textures[int(index_fraction * len(textures))]
        crops.append(_crop_texture(texture, height, width, scale, top_fraction, left_fraction).to(images.device))
    return images.float().mul_(image_weight).add_(torch.cat(crops).float(), alpha=frost_weight)


def _crop_texture(
    texture: Tensor, height: int, width: int, scale: float, top_fraction: float, left_fraction: float
) -> Tensor:
    """Return a uint8 crop (1, 3, height, width) of `texture` resized by `scale`, or by more if it is too small.

    `top_fraction` and `left_fraction`, in [0, 1), select among the valid crop offsets.
    """
    texture_height, texture_width = texture.shape[1:]
    scale = max(scale, height / texture_height, width / texture_width)
    crop_height, crop_width = max(1, round(height / scale)), max(1, round(width / scale))
    top = int(top_fraction * (texture_height - crop_height + 1))
    left = int(left_fraction * (texture_width - crop_width + 1))
    crop = texture[None, :, top : top + crop_height, left : left + crop_width]
    return crop if scale == 1 else quantize_to_uint8(F.interpolate(crop.float(), (height, width), mode="bilinear"))


def add_fog(images: Tensor, rng: BatchRng, density: float, decay: float) -> Tensor:
    """Add `density` times a plasma fractal of `decay`, and rescale so that no image exceeds its original maximum."""
    height, width = images.shape[2:]
    fractal = _sample_plasma_fractal(rng, max(height, width), decay)[:, None, :height, :width]
    max_values = images.amax(dim=(1, 2, 3), keepdim=True).float()
    return images.float().add_(fractal, alpha=255 * density).mul_(max_values / (max_values + 255 * density))


def _sample_plasma_fractal(rng: BatchRng, min_size: int, decay: float) -> Tensor:
    """Sample periodic diamond-square height maps (B, S, S) in [0, 1], where S is `min_size` rounded up to a power of 2.

    The noise amplitude decreases by a factor of `decay ** 2` per octave.
    """
    octave_count = max(1, (min_size - 1).bit_length())
    noise = rng.sample_uniform(4**octave_count)
    corners = torch.zeros_like(noise[:, :1, None])
    for octave in range(octave_count):
        size = 2**octave
        # The maps are normalized at the end, so only the ratio of the amplitudes matters.
        displacements = noise[:, size**2 : 4 * size**2].view(-1, 3, size, size) * decay ** (-2 * octave)
        centers, top_midpoints, left_midpoints = displacements.unbind(1)
        horizontal_sums, vertical_sums = corners + corners.roll(-1, 2), corners + corners.roll(-1, 1)
        centers.add_(horizontal_sums + horizontal_sums.roll(-1, 1), alpha=0.25)
        top_midpoints.add_(horizontal_sums + centers + centers.roll(1, 1), alpha=0.25)
        left_midpoints.add_(vertical_sums + centers + centers.roll(1, 2), alpha=0.25)
        corners = F.pixel_shuffle(torch.stack([corners, top_midpoints, left_midpoints, centers], dim=1), 2)[:, 0]
    corners -= corners.amin(dim=(1, 2), keepdim=True)
    return corners.div_(corners.amax(dim=(1, 2), keepdim=True))


def add_spatter(
    images: Tensor,
    rng: BatchRng,
    mean: float,
    std: float,
    sigma: float,
    threshold: float,
    strength: float,
    is_mud: bool,
) -> Tensor:
    """Add water or mud drops where normal noise of `mean` and `std`, smoothed by `sigma`, exceeds `threshold`.

    `strength` is the opacity of the water or, if `is_mud`, the standard deviation of the blur of the mud mask.
    """
    noise = apply_gaussian_filter(rng.sample_normal(1, *images.shape[2:]), sigma).contiguous().mul_(std).add_(mean)
    liquid_layer = F.threshold(noise, threshold, 0)
    images = images.float()
    color = images.new_tensor(_MUD_COLOR if is_mud else _WATER_COLOR)[:, None, None]
    if is_mud:
        mud_mask = F.threshold(apply_gaussian_filter(liquid_layer.sign(), strength).contiguous(), 0.8, 0)
        return images.addcmul(color - images, mud_mask)
    depth_maps = quantize_to_uint8(255 * liquid_layer)[:, 0].cpu().numpy()
    highlights = np.stack([_render_water_highlights(depth_map) for depth_map in depth_maps])
    return images.addcmul_(torch.from_numpy(highlights).to(images.device)[:, None], color, value=strength)


def _render_water_highlights(depth_map: np.ndarray) -> np.ndarray:
    """Render embossed drops, float32 (H, W) in [0, 1], from the uint8 `depth_map` (H, W) of the water."""
    edge_distances = cv2.distanceTransform(255 - cv2.Canny(depth_map, 50, 150), cv2.DIST_L2, 5)
    height_map = cv2.equalizeHist(cv2.blur(np.minimum(edge_distances, 20), (3, 3)).astype(np.uint8))
    highlights = depth_map * cv2.blur(cv2.filter2D(height_map, cv2.CV_8U, _EMBOSS_KERNEL), (3, 3)).astype(np.float32)
    return highlights / max(highlights.max(), 1)
