"""Execution of one audit: run the unfinished probes, and write the summary."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from vitproof.analysis.gates import evaluate_gate
from vitproof.analysis.image_selection import get_dataset_prefix
from vitproof.analysis.metrics import score_outcomes
from vitproof.artifacts.audit import Audit, AuditRecord
from vitproof.artifacts.outcomes import is_step_finished, read_outcomes, write_step_results
from vitproof.artifacts.run import Run
from vitproof.artifacts.scored_images import write_scored_images
from vitproof.artifacts.training_log import read_training_curves
from vitproof.auditing.corrupter import DatasetCorrupter
from vitproof.auditing.datasets import AuditDatasets
from vitproof.auditing.exclusion import exclude_training_images, list_scored_images
from vitproof.auditing.probes.base import ProbeContext
from vitproof.auditing.protocol import build_protocol, list_metric_names
from vitproof.auditing.requirements import plan_probes
from vitproof.auditing.scorer import DatasetScorer
from vitproof.auditing.selection import select_probes
from vitproof.config.gates import Gate
from vitproof.config.schema import AuditConfig
from vitproof.data.batch_cache import DecodedImageCache
from vitproof.inference.evaluator import DatasetEvaluator
from vitproof.inference.factory import create_inference_model, resolve_precision
from vitproof.models.base import BaseClassifier
from vitproof.runtime import distributed
from vitproof.runtime.device import DeviceContext

logger = logging.getLogger(__name__)

_MAX_CACHE_BYTES = 128 << 20


class AuditRunner:
    """An audit of `classifier` on `datasets`, as `config` specifies.

    The constructor raises any InputError that would stop the audit later.
    """

    def __init__(self, classifier: BaseClassifier, datasets: AuditDatasets, config: AuditConfig) -> None:
        self.classifier, self.config = classifier, config
        self.device_context = DeviceContext.from_config(config)
        self.audited_run = Run.find(classifier.directory)
        datasets.check_class_names(classifier.label_map)
        min_bit_depth = config.bit_depth or classifier.bit_depth or datasets.clean.bit_depth
        datasets = datasets.map_sets(lambda images: images.with_min_bit_depth(min_bit_depth))
        self.datasets = exclude_training_images(datasets, classifier.training_images, config.group)
        self.probe_plan = plan_probes(config.probes, classifier)
        self.corrupter = None
        if "corruption" in self.probe_plan.names:
            self.corrupter = DatasetCorrupter.from_config(config.corruption, datasets.clean, config.seed)
        self.protocol = build_protocol(
            classifier,
            datasets,
            config,
            probe_names=self.probe_plan.names,
            scored_datasets=self.datasets,
            run=self.audited_run,
            corrupter=self.corrupter,
            precision=resolve_precision(classifier, config, self.device_context),
        )
        self.probes = select_probes(self.protocol, classifier, self.datasets, config, self.corrupter)

    @functools.cached_property
    def metric_names(self) -> list[str]:
        """The names of the metrics that the audit can report."""
        conditions = [condition for probe in self.probes for condition in probe.list_conditions()]
        return list_metric_names(conditions, self.protocol)

    def select_measurable_gates(self, gates: Sequence[Gate]) -> list[Gate]:
        """Return `gates` without those on a set that has no scored image, which fail when they are evaluated."""
        empty_prefixes = self.protocol.datasets.keys() - set(map(get_dataset_prefix, self.metric_names))
        return [gate for gate in gates if get_dataset_prefix(gate.metric) not in empty_prefixes]

    def run(self, audit_directory: Path, gates: Sequence[Gate] = ()) -> Audit:
        """Run or resume the audit in `audit_directory`, which the caller has locked, and evaluate `gates`."""
        runtime = dataclasses.replace(self.device_context, precision=self.protocol.precision)
        logger.info(f"Auditing {self.classifier.name} on {len(self.datasets.clean):,} images ({runtime})")
        with (
            self.device_context.activate(),
            closing(DecodedImageCache(_MAX_CACHE_BYTES, spill_to_disk=True)) as cache,
        ):
            context = self._create_context(cache)
            for probe in self.probes:
                if distributed.run_on_main_process(functools.partial(is_step_finished, audit_directory, probe.step)):
                    logger.info("Keeping the finished step '%s'.", probe.step)
                    continue
                if not probe.requires_float32_weights:
                    context.model.cast_weights()
                result = probe.run(context)
                distributed.run_on_main_process(
                    functools.partial(
                        write_step_results, audit_directory, probe.step, result.outcomes, result.thumbnails
                    )
                )
        return distributed.run_on_main_process(lambda: self._write_summary(audit_directory, gates))

    def _create_context(self, cache: DecodedImageCache) -> ProbeContext:
        """Create the scorers. The clean images go into `cache` if several probes read them."""
        model = create_inference_model(self.classifier, self.device_context, self.config.batch_size)
        evaluators = {
            prefix: DatasetEvaluator(images, model) for prefix, images in self.datasets.sets_by_prefix.items()
        }
        if len(self.protocol.probes) > 1:
            transforms = [model.preprocessing]
            if self.corrupter:
                transforms.append(self.corrupter.get_input_transform(model.preprocessing))
            evaluators["clean"] = DatasetEvaluator(self.datasets.clean, model, transforms, cache=cache)
        return ProbeContext(model, {prefix: DatasetScorer(evaluator) for prefix, evaluator in evaluators.items()})

    def _write_summary(self, audit_directory: Path, gates: Sequence[Gate]) -> Audit:
        steps = tuple(str(probe.step) for probe in self.probes)
        scored_images = list_scored_images(self.datasets)
        write_scored_images(audit_directory, scored_images)
        scores = score_outcomes(read_outcomes(audit_directory, steps), self.protocol.mce_prefixes, scored_images)
        metrics = {name: score.estimate for name, score in scores.items()}
        run = self.audited_run
        record = AuditRecord(
            protocol=dataclasses.replace(self.protocol, finished_steps=steps),
            skipped_probes=self.probe_plan.skip_reasons or None,
            metrics=metrics,
            gates=[evaluate_gate(gate, metrics, self.protocol.datasets) for gate in gates],
            run=dataclasses.replace(run.record, curves=read_training_curves(run.directory)) if run else None,
        )
        return Audit.write(audit_directory, record)
