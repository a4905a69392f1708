"""The probe of Qin et al. (2022, figures 1 and 2): accuracy and confidence on views that destroy shape."""

import functools
from collections.abc import Callable, Iterator
from typing import override

import numpy as np
from torch import Tensor

from vitproof import patches
from vitproof.artifacts.audit import PatchProtocol
from vitproof.artifacts.outcomes import AuditStep
from vitproof.auditing.probes.base import Probe, ProbeContext, ProbeResult
from vitproof.auditing.scorer import encode_thumbnails
from vitproof.config.image_size import ImageSize
from vitproof.config.schema import PatchProbeConfig
from vitproof.errors import InputError
from vitproof.seeding import create_generator

_EXAMPLE_COUNT = 4
_DEFAULT_PATCH_SIZE = 16


class PatchProbe(Probe):
    """Classifies the clean images under shuffle, rotate and infill, as `protocol` specifies, with `seed`."""

    step = AuditStep.PATCH

    def __init__(self, protocol: PatchProtocol, seed: int) -> None:
        self.seed = seed
        self.views: dict[str, Callable[..., Tensor]] = {
            f"patch/{name}/{tile_size}": functools.partial(view, tile=tile_size)
            for name, view in (("shuffle", patches.shuffle), ("rotate", patches.rotate))
            for tile_size in protocol.tile_sizes
        }
        for rate in protocol.infill_rates:
            infill = functools.partial(patches.infill, tile=protocol.infill_tile_size, rate=rate)
            self.views[f"patch/infill/{rate:g}"] = infill

    @override
    def list_conditions(self) -> list[str]:
        return list(self.views)

    @override
    def run(self, context: ProbeContext) -> ProbeResult:
        scorer = context.clean_scorer

        def create_views(indices: np.ndarray, images: Tensor) -> Iterator[tuple[str, Tensor]]:
            content_hashes = scorer.images.content_hashes[indices].tolist()
            for condition, view in self.views.items():
                generators = [create_generator(self.seed, condition, content_hash) for content_hash in content_hashes]
                yield condition, view(images, generator=generators)

        def encode_examples(indices: np.ndarray, images: Tensor) -> dict[str, np.ndarray]:
            views = dict(create_views(indices, images)) | {"clean": images}
            return {condition: encode_thumbnails(view) for condition, view in views.items()}

        predictions = scorer.classify_views(create_views, "patch views")
        outcomes = [scorer.build_outcomes(condition, predictions[condition]) for condition in self.views]

        indices = scorer.select_sample(_EXAMPLE_COUNT)
        example_predictions = {condition: predictions[condition][indices] for condition in self.views}
        example_predictions["clean"] = scorer.classify_images(None, indices)
        thumbnails = []
        for condition, jpegs in scorer.evaluator.evaluate(encode_examples, indices=indices).items():
            thumbnails += scorer.build_thumbnails(condition, indices, example_predictions[condition], jpegs)
        return ProbeResult(outcomes, thumbnails)


def resolve_patch_protocol(config: PatchProbeConfig, image_size: ImageSize, patch_size: int | None) -> PatchProtocol:
    """Return the views of `config` for a model with `image_size` and `patch_size`.

    The default tile sizes are 1, 2 and 4 patches; 1.5 patches, which cuts across patches; and 16 and 32 px, which all
    models share.

    Raises:
        InputError: If a tile exceeds half of the shorter side, or an infill rate would replace every tile.
    """
    patch_size = patch_size or _DEFAULT_PATCH_SIZE
    default_sizes = {patch_size, patch_size * 3 // 2, 2 * patch_size, 4 * patch_size, 16, 32}
    max_tile_size = min(image_size) // 2
    tile_sizes = config.tiles or [size for size in default_sizes if size <= max_tile_size] or [max_tile_size]
    if max(tile_sizes) > max_tile_size:
        raise InputError(
            f"patch.tiles must be at most half of the model's {image_size} px input, not {max(tile_sizes)}."
        )
    infill_tile_size = min(16, min(image_size) // 4)
    row_count, column_count = (length // infill_tile_size for length in image_size)
    for rate in config.infill_rates:
        if all(round(tile_count * rate**0.5) == tile_count for tile_count in (row_count, column_count)):
            raise InputError(
                f"patch.infill_rates contains {rate}, which replaces all {row_count} x {column_count} tiles."
            )
    return PatchProtocol(
        tile_sizes=tuple(sorted(set(tile_sizes))), infill_tile_size=infill_tile_size, infill_rates=config.infill_rates
    )
