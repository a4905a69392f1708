import math
from collections import Counter

import pytest
import torch
from augment_samples import create_generator, create_skewed_images
from torchvision.transforms import v2

from vitproof.augment import augmix, operations, policies, randaugment
from vitproof.errors import InputError

TORCHVISION_OPERATION_NAMES = [
    "ShearX",
    "ShearY",
    "TranslateX",
    "TranslateY",
    "Rotate",
    "Posterize",
    "Solarize",
    "AutoContrast",
    "Equalize",
]
parametrize_policies = pytest.mark.parametrize("policy", [randaugment, augmix])


def get_unbound_function(operation):
    return getattr(operation, "func", operation)


def collect_rotation_angles(chains):
    return {
        operation.keywords["degrees"]
        for chain in chains
        for operation in chain
        if get_unbound_function(operation) is operations.rotate
    }


@pytest.fixture
def recorded_chains(monkeypatch):
    """Record the operation chains that the policies apply during a test."""
    recorded_chains, apply_chains = [], policies._apply_chains

    def record_chains(images, chains):
        recorded_chains.extend(chains)
        return apply_chains(images, chains)

    monkeypatch.setattr(policies, "_apply_chains", record_chains)
    return recorded_chains


@pytest.mark.parametrize(
    ("policy", "reference", "level_count"),
    [(randaugment, v2.RandAugment(), 31), (augmix, v2.AugMix(all_ops=False), 10)],
)
def test_operation_table_matches_torchvision(policy, reference, level_count, monkeypatch):
    images = torch.randint(256, (1, 3, 37, 52), generator=create_generator()).byte()
    tables, build_operation_table = [], policies._build_operation_table

    def record_table(*args, **kwargs):
        tables.append(build_operation_table(*args, **kwargs))
        return tables[0]

    monkeypatch.setattr(policies, "_build_operation_table", record_table)
    policy(images, generator=create_generator())

    for name, operations_by_level in zip(TORCHVISION_OPERATION_NAMES, tables[0], strict=True):
        compute_magnitudes, is_signed = reference._AUGMENTATION_SPACE[name]
        magnitudes = compute_magnitudes(level_count, 37, 52)
        magnitudes = [0.0] * level_count if magnitudes is None else magnitudes.tolist()
        # A coordinate midway between two source pixels may round to either.
        perturbations = [-1e-4, 1e-4] if name in {"ShearX", "ShearY", "Rotate"} else [0]
        for magnitude, operations_by_sign in zip(magnitudes, operations_by_level, strict=True):
            signed_magnitudes = (magnitude, -magnitude if is_signed else magnitude)
            for operation, signed_magnitude in zip(operations_by_sign, signed_magnitudes, strict=True):
                expected_candidates = [
                    reference._apply_image_or_video_transform(
                        images, name, signed_magnitude + perturbation, v2.InterpolationMode.NEAREST, reference._fill
                    )
                    for perturbation in perturbations
                ]
                assert (operation(images) == torch.stack(expected_candidates)).any(0).all(), (name, signed_magnitude)


def test_randaugment_samples_ten_operations_uniformly_with_both_signs(recorded_chains):
    randaugment(create_skewed_images(1500, 4, 4), operations=2, generator=create_generator())
    function_counts = Counter(get_unbound_function(operation) for chain in recorded_chains for operation in chain)
    assert len(function_counts) == 10
    assert all(240 < count < 360 for count in function_counts.values())
    assert collect_rotation_angles(recorded_chains) == {-9, 9}


@pytest.mark.parametrize(("depth", "expected_lengths"), [(None, {1, 2, 3}), (1, {1}), (4, {4})])
def test_augmix_chains_match_width_depth_and_severity(depth, expected_lengths, recorded_chains):
    augmix(create_skewed_images(200, 4, 4), severity=4, width=5, depth=depth, generator=create_generator())
    chains = [[operation for operation in chain if operation is not None] for chain in recorded_chains]
    assert len(chains) == 200 * 5
    assert {len(chain) for chain in chains} == expected_lengths
    assert {round(degrees) for degrees in collect_rotation_angles(chains)} == {-10, -7, -3, 0, 3, 7, 10}


def test_batched_chains_match_sequential_application(recorded_chains):
    images = create_skewed_images(40)
    outputs = randaugment(images, operations=3, generator=create_generator())
    for image, chain, actual in zip(images.split(1), recorded_chains, outputs.split(1), strict=True):
        expected = image
        for operation in filter(None, chain):
            expected = operation(expected)
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 5.0])
def test_augmix_weight_of_original_is_beta_distributed(alpha, monkeypatch):
    monkeypatch.setattr(policies, "_apply_chains", lambda images, chains: [image * 0 for image in images])
    weights = augmix(torch.full((3000, 3, 1, 1), 255).byte(), alpha=alpha, generator=create_generator()) / 255
    assert weights.mean().item() == pytest.approx(0.5, abs=0.03)
    assert weights.var().item() == pytest.approx(1 / (8 * alpha + 4), rel=0.1)


@pytest.mark.parametrize("alpha", [1e-4, 1.0])
def test_augmix_weights_sum_to_one(alpha, monkeypatch):
    monkeypatch.setattr(policies, "_apply_chains", lambda images, chains: images)
    images = torch.randint(256, (50, 3, 8, 8), generator=create_generator()).byte()
    assert torch.equal(augmix(images, alpha=alpha, generator=create_generator()), images)


def test_randaugment_with_zero_operations_returns_copy():
    images = create_skewed_images()
    actual = randaugment(images, operations=0)
    assert torch.equal(actual, images)
    assert actual.data_ptr() != images.data_ptr()


@parametrize_policies
def test_explicit_generator_is_only_source_of_randomness(policy):
    images, global_rng_state, generator = create_skewed_images(16), torch.get_rng_state(), create_generator()
    first_output, second_output = policy(images, generator=generator), policy(images, generator=generator)
    assert torch.equal(first_output, policy(images, generator=create_generator()))
    assert not torch.equal(first_output, second_output)
    assert torch.equal(torch.get_rng_state(), global_rng_state)


@parametrize_policies
def test_generator_defaults_to_global_generator(policy):
    images = create_skewed_images()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        assert torch.equal(policy(images), policy(images, generator=create_generator(3)))


@parametrize_policies
def test_operations_are_sampled_per_image(policy):
    outputs = policy(create_skewed_images(1).expand(32, -1, -1, -1), generator=create_generator())
    assert len(outputs.unique(dim=0)) > 24


@parametrize_policies
def test_output_is_independent_of_other_images_in_batch(policy):
    images, modified_images = create_skewed_images(64), create_skewed_images(64)
    modified_images[1::2] = 255 - modified_images[1::2]
    expected = policy(images, generator=create_generator())
    assert torch.equal(policy(modified_images, generator=create_generator())[::2], expected[::2])


@parametrize_policies
def test_output_is_independent_of_chunk_size_and_memory_format(policy, monkeypatch):
    images = create_skewed_images(64)
    expected = policy(images, generator=create_generator())
    assert torch.equal(policy(images.to(memory_format=torch.channels_last), generator=create_generator()), expected)
    monkeypatch.setattr(policies, "_CPU_CHUNK_NUMEL", 1)
    assert torch.equal(policy(images, generator=create_generator()), expected)


@pytest.mark.parametrize(("policy", "settings"), [(randaugment, {"magnitude": 30}), (augmix, {"severity": 10})])
@pytest.mark.parametrize("shape", [(1, 32, 32), (0, 8, 8), (40, 1, 1), (40, 1, 9), (40, 50, 2), (40, 21, 34)])
def test_policy_preserves_shape_and_does_not_mutate_input(policy, settings, shape):
    images = create_skewed_images(*shape)
    actual = policy(images, **settings, generator=create_generator())
    assert (actual.shape, actual.dtype) == (images.shape, torch.uint8)
    assert torch.equal(images, create_skewed_images(*shape))


@parametrize_policies
def test_zero_images_map_to_zero(policy):
    assert not policy(torch.zeros(64, 3, 20, 20, dtype=torch.uint8), generator=create_generator()).any()


@parametrize_policies
def test_policy_makes_no_device_to_host_transfer(policy):
    images = create_skewed_images(64)
    actual = policy(images.to("meta"), generator=create_generator())
    assert (actual.device.type, actual.shape) == ("meta", images.shape)


@parametrize_policies
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="requires an accelerator")
def test_accelerator_output_matches_cpu(policy):
    images = create_skewed_images(64)
    actual = policy(images.to(torch.accelerator.current_accelerator()), generator=create_generator())
    expected = policy(images, generator=create_generator())
    assert (actual.cpu().int() - expected).abs().max() <= 1


@pytest.mark.parametrize(
    ("policy", "parameter_name", "value"),
    [
        (randaugment, "operations", -1),
        (randaugment, "magnitude", 31),
        (randaugment, "magnitude", 4.5),
        (augmix, "severity", 0),
        (augmix, "severity", 11),
        (augmix, "width", 0),
        (augmix, "depth", 0),
        (augmix, "alpha", 0),
        (augmix, "alpha", math.nan),
    ],
)
def test_invalid_argument_raises_error_with_parameter_name(policy, parameter_name, value):
    with pytest.raises(InputError, match=parameter_name):
        policy(create_skewed_images(), **{parameter_name: value})


@parametrize_policies
@pytest.mark.parametrize(
    "images", [create_skewed_images().float(), create_skewed_images()[0], create_skewed_images()[:, :2]]
)
def test_invalid_dtype_or_shape_raises_input_error(policy, images):
    with pytest.raises(InputError, match="uint8 images of shape"):
        policy(images)


@parametrize_policies
def test_grayscale_output_equals_each_channel_of_gray_rgb_output(policy):
    images = create_skewed_images(30)[:, :1]
    expected = policy(images.repeat(1, 3, 1, 1), generator=create_generator())
    assert torch.equal(policy(images, generator=create_generator()).expand_as(expected), expected)
