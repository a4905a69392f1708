"""Audits that are written from given outcomes, without a model."""

import dataclasses
from pathlib import Path

import numpy as np

from vitproof.analysis.gates import evaluate_gate
from vitproof.analysis.metrics import score_outcomes
from vitproof.artifacts.audit import Audit, AuditRecord
from vitproof.artifacts.outcomes import (
    SHIFT_STEP_PREFIX,
    Column,
    build_outcome_table,
    dictionary_encode,
    read_outcomes,
    write_step_results,
)
from vitproof.artifacts.scored_images import ScoredImages, write_scored_images
from vitproof.config.gates import parse_gates

IMAGE_COUNT = 60
IMAGE_INDICES = np.arange(IMAGE_COUNT)
CLASS_NAMES = ["dog", "cat", "house"]


def create_keys(indices):
    """Return keys that float64 cannot distinguish."""
    return np.asarray(indices, np.uint64) + np.uint64(2**63)


def create_outcomes(condition, correct, indices=IMAGE_INDICES):
    """Return the rows `indices` of a set whose classes are blocks of 20 images. `correct` has one value per image."""
    correct = np.broadcast_to(correct, IMAGE_COUNT)[indices]
    columns = {
        Column.IMAGE_KEY: create_keys(indices),
        Column.LABEL: dictionary_encode(indices // 20, CLASS_NAMES),
        Column.CORRECT: correct,
        Column.IN_TOP5: correct,
        Column.CONFIDENCE: (0.7 + indices / 300).astype(np.float32),
        Column.VALUE: (indices / 100).astype(np.float32),
    }
    return build_outcome_table(condition, columns)


def write_audit(
    directory, correct_by_prefix, *, scored=None, group_ids=IMAGE_INDICES, metadata=None, steps=None, gates=()
):
    """Write an audit. `scored` maps prefixes to the scored indices, all by default; "format1" stores none.

    `metadata` maps prefixes to overrides of their fields, and `steps` maps further steps to their outcome tables.
    """
    protocol = Audit.open(Path(__file__).parent / "format1/audit").record.protocol
    datasets, scored_images, steps = {}, {}, dict(steps or {})
    for index, (prefix, correct) in enumerate(correct_by_prefix.items()):
        fields = {"image_count": IMAGE_COUNT}
        indices = IMAGE_INDICES
        if scored != "format1":
            indices = np.asarray((scored or {}).get(prefix, IMAGE_INDICES), int)
            scored_images[prefix] = ScoredImages(create_keys(indices), create_keys(group_ids[indices]))
            fields |= {
                "excluded_image_count": IMAGE_COUNT - len(indices),
                "group_count": len(set(group_ids[indices])),
                "group_source": "column 'track'",
            }
        datasets[prefix] = dataclasses.replace(protocol.datasets["clean"], **fields | (metadata or {}).get(prefix, {}))
        if len(indices):
            # The rows of excluded images remain, as in a resumed audit.
            steps["clean" if prefix == "clean" else f"{SHIFT_STEP_PREFIX}{index}"] = [create_outcomes(prefix, correct)]
    for step, tables in steps.items():
        write_step_results(directory, step, tables, [])
    if scored_images:
        write_scored_images(directory, scored_images)
    scores = score_outcomes(read_outcomes(directory, steps), (), scored_images or None)
    metrics = {name: score.estimate for name, score in scores.items()}
    protocol = dataclasses.replace(
        protocol, datasets=datasets, finished_steps=tuple(steps), patch=None, corruption=None
    )
    results = [evaluate_gate(gate, metrics, datasets) for gate in parse_gates(gates)]
    return Audit.write(directory, AuditRecord(protocol=protocol, metrics=metrics, gates=results))
