"""The published corruption parameters. A tuple has one value per severity, and a scalar applies to all five."""

PROFILE_SIZE = {"imagenet": 224, "cifar": 32}
"""The image size in pixels for which each profile was calibrated."""

SEVERITIES = (1, 2, 3, 4, 5)
"""The valid severities."""

type _ParameterTable = dict[str, dict[str, float | tuple[float, ...]]]

_IMAGENET_PARAMETERS: _ParameterTable = {
    "gaussian_noise": {"sigma": (0.08, 0.12, 0.18, 0.26, 0.38)},
    "shot_noise": {"photon_count": (60, 25, 12, 5, 3)},
    "impulse_noise": {"probability": (0.03, 0.06, 0.09, 0.17, 0.27)},
    "defocus_blur": {"radius": (3, 4, 6, 8, 10), "antialias_sigma": (0.1, 0.5, 0.5, 0.5, 0.5)},
    "glass_blur": {"sigma": (0.7, 0.9, 1, 1.1, 1.5), "max_offset": (1, 2, 2, 3, 4), "iterations": (2, 1, 3, 2, 2)},
    "motion_blur": {"radius": (10, 15, 15, 15, 20), "sigma": (3, 5, 8, 12, 15)},
    "zoom_blur": {"max_zoom": (1.11, 1.15, 1.2, 1.24, 1.3), "zoom_step": (0.01, 0.01, 0.02, 0.02, 0.03)},
    "snow": {
        "mean": (0.1, 0.2, 0.55, 0.55, 0.55),
        "std": 0.3,
        "zoom": (3, 2, 4, 4.5, 2.5),
        "threshold": (0.5, 0.5, 0.9, 0.85, 0.85),
        "radius": (10, 12, 12, 12, 12),
        "sigma": (4, 4, 8, 8, 12),
        "image_weight": (0.8, 0.7, 0.7, 0.65, 0.55),
    },
    "frost": {"image_weight": (1, 0.8, 0.7, 0.65, 0.6), "frost_weight": (0.4, 0.6, 0.7, 0.7, 0.75), "scale": 1},
    "fog": {"density": (1.5, 2, 2.5, 2.5, 3), "decay": (2, 2, 1.7, 1.5, 1.4)},
    "brightness": {"offset": (0.1, 0.2, 0.3, 0.4, 0.5)},
    "contrast": {"gain": (0.4, 0.3, 0.2, 0.1, 0.05)},
    "elastic_transform": {
        "amplitude": (2, 2, 0.05, 0.07, 0.12),
        "sigma": (0.7, 0.08, 0.01, 0.01, 0.01),
        "affine_jitter": (0.1, 0.2, 0.02, 0.02, 0.02),
        "reference_size": 244,
    },
    "pixelate": {"scale": (0.6, 0.5, 0.4, 0.3, 0.25)},
    "jpeg_compression": {"quality": (25, 18, 15, 10, 7)},
    "speckle_noise": {"sigma": (0.15, 0.2, 0.35, 0.45, 0.6)},
    "gaussian_blur": {"sigma": (1, 2, 3, 4, 6)},
    "spatter": {
        "mean": (0.65, 0.65, 0.65, 0.65, 0.67),
        "std": (0.3, 0.3, 0.3, 0.3, 0.4),
        "sigma": (4, 3, 2, 1, 1),
        "threshold": (0.69, 0.68, 0.68, 0.65, 0.65),
        "strength": (0.6, 0.6, 0.5, 1.5, 1.5),
        "is_mud": (False, False, False, True, True),
    },
    "saturate": {"gain": (0.3, 0.1, 2, 5, 20), "offset": (0, 0, 0, 0.1, 0.2)},
}

_CIFAR_PARAMETERS: _ParameterTable = {
    "gaussian_noise": {"sigma": (0.04, 0.06, 0.08, 0.09, 0.1)},
    "shot_noise": {"photon_count": (500, 250, 100, 75, 50)},
    "impulse_noise": {"probability": (0.01, 0.02, 0.03, 0.05, 0.07)},
    "defocus_blur": {"radius": (0.3, 0.4, 0.5, 1, 1.5), "antialias_sigma": (0.4, 0.5, 0.6, 0.2, 0.1)},
    "glass_blur": {"sigma": (0.05, 0.25, 0.4, 0.25, 0.4), "max_offset": 1, "iterations": (1, 1, 1, 2, 2)},
    "motion_blur": {"radius": (6, 6, 6, 8, 9), "sigma": (1, 1.5, 2, 2, 2.5)},
    "zoom_blur": {"max_zoom": (1.06, 1.11, 1.15, 1.2, 1.25), "zoom_step": 0.01},
    "snow": {
        "mean": (0.1, 0.1, 0.15, 0.25, 0.3),
        "std": (0.2, 0.2, 0.3, 0.3, 0.3),
        "zoom": (1, 1, 1.75, 2.25, 1.25),
        "threshold": (0.6, 0.5, 0.55, 0.6, 0.65),
        "radius": (8, 10, 10, 12, 14),
        "sigma": (3, 4, 4, 6, 12),
        "image_weight": (0.95, 0.9, 0.9, 0.85, 0.8),
    },
    "frost": {"image_weight": (1, 1, 0.9, 0.85, 0.75), "frost_weight": (0.2, 0.3, 0.4, 0.4, 0.45), "scale": 0.2},
    "fog": {"density": (0.2, 0.5, 0.75, 1, 1.5), "decay": (3, 3, 2.5, 2, 1.75)},
    "brightness": {"offset": (0.05, 0.1, 0.15, 0.2, 0.3)},
    "contrast": {"gain": (0.75, 0.5, 0.4, 0.3, 0.15)},
    "elastic_transform": {
        "amplitude": (0, 0.05, 0.08, 0.1, 0.1),
        "sigma": (0, 0.2, 0.06, 0.04, 0.03),
        "affine_jitter": (0.08, 0.07, 0.06, 0.05, 0.03),
        "reference_size": 32,
    },
    "pixelate": {"scale": (0.95, 0.9, 0.85, 0.75, 0.65)},
    "jpeg_compression": {"quality": (80, 65, 58, 50, 40)},
    "speckle_noise": {"sigma": (0.06, 0.1, 0.12, 0.16, 0.2)},
    "gaussian_blur": {"sigma": (0.4, 0.6, 0.7, 0.8, 1)},
    "spatter": {
        "mean": (0.62, 0.65, 0.65, 0.65, 0.65),
        "std": (0.1, 0.1, 0.3, 0.1, 0.1),
        "sigma": (0.7, 0.8, 1, 0.7, 0.5),
        "threshold": (0.7, 0.7, 0.69, 0.69, 0.68),
        "strength": (0.5, 0.5, 0.5, 0.6, 0.6),
        "is_mud": (False, False, False, True, True),
    },
    "saturate": {"gain": (0.3, 0.1, 1.5, 2, 2.5), "offset": (0, 0, 0, 0.1, 0.2)},
}

_PARAMETERS_BY_PROFILE = {"imagenet": _IMAGENET_PARAMETERS, "cifar": _CIFAR_PARAMETERS}


def get_parameters(profile: str, name: str, severity: int) -> dict[str, float]:
    """Return the keyword arguments of the corruption `name` at `severity` in `profile`."""
    parameters = _PARAMETERS_BY_PROFILE[profile][name]
    return {key: values[severity - 1] if isinstance(values, tuple) else values for key, values in parameters.items()}
