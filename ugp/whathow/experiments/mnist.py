"""Sections 5.1 and 5.2: sequences of MNIST tasks, with a single shared output head."""

import math
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from ugp.data.messages import Arrays
from ugp.whathow.experiments import baselines, learners
from ugp.whathow.experiments.networks import build_mlp
from ugp.whathow.experiments.settings import TrialSpec
from ugp.whathow.experiments.trial import Scores, Tensors, Trial, get_bounded_loss
from ugp.whathow.inner_loop import Model

LEARNER_CLASSES: dict[str, type[learners.OnlineLearner]] = {
    "none": learners.AdamLearner,
    "joint": learners.AdamLearner,
    "bgd": learners.BgdLearner,
    "ewc": baselines.Ewc,
    "online-ewc": baselines.OnlineEwc,
    "si": baselines.SynapticIntelligence,
    "lwf": baselines.Lwf,
    "dgr": baselines.Dgr,
    "dgr-distill": baselines.DgrDistill,
    "whathow": learners.WhatHowLearner,
}
_CONTEXT_COUNT = 5  # per task; the few-shot accuracy is the mean over them
_CURVE_IMAGES = 2000

Batch = tuple[Tensor, Tensor]  # inputs [N, pixels] and labels [N]
Contexts = list[list[Batch]]  # indexed by task


@dataclass(frozen=True)
class TaskDataset:
    """The examples of one task: the rows `indices` of `images`, permuted by `pixel_order`."""

    images: Tensor
    labels: Tensor
    indices: Tensor
    pixel_order: Tensor | None

    def sample_batch(self, count: int) -> Batch:
        return self._get_batch(self.indices[torch.randint(len(self.indices), (count,))])

    def get_first(self, count: int | None = None) -> Batch:
        return self._get_batch(self.indices[:count])

    def _get_batch(self, indices: Tensor) -> Batch:
        images = self.images.index_select(0, indices)
        if self.pixel_order is not None:
            images = images.gather(1, self.pixel_order.expand_as(images))
        return images.float().div_(255), self.labels[indices]


def _compute_loss(model: Model, inputs: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(model(inputs), labels)


@torch.no_grad()
def _compute_accuracy(model: Model, batch: Batch) -> float:
    """Return the accuracy on `batch` in per cent, or NaN if any logit is not finite."""
    logits = model(batch[0])
    accuracy = (logits.argmax(1) == batch[1]).float().mean().item()
    return 100 * accuracy if logits.isfinite().all() else math.nan


class MnistTrial(Trial):
    def __init__(self, spec: TrialSpec, data: Arrays, device: str) -> None:
        super().__init__(spec, data, device)
        self._has_conflicts = spec.experiment == "label-permuted"
        transforms = _sample_transforms(spec)
        images, digits = torch.tensor(data["train-images"]), torch.tensor(data["train-labels"])
        test_split = torch.tensor(data["t10k-images"]), torch.tensor(data["t10k-labels"])
        if self.settings.validation:  # the last sixth of the training set replaces the test set
            count = len(images) * 5 // 6
            test_split = images[count:], digits[count:]
            images, digits = images[:count], digits[:count]
        self.train_sets = _build_datasets(images.to(device), digits, transforms)
        self.test_sets = _build_datasets(test_split[0].to(device), test_split[1], transforms)
        width, class_count = self.settings.width, int(transforms[0][0].max()) + 1
        widths = [self.train_sets[0].images.shape[1], width, width, class_count]
        model = build_mlp(widths, use_bfloat16=self.use_bfloat16).to(device)
        self.learner = LEARNER_CLASSES[spec.method](model, _compute_loss, self.settings)

    def train_step(self, step: int) -> None:
        task, batch_size = step // self.period_steps, self.settings.batch
        if task and step % self.period_steps == 0:
            inputs, _ = self.train_sets[task - 1].get_first(self.settings.fisher_samples or 0)
            self.learner.end_task(inputs)
        if self.method == "joint":
            batch_size = math.ceil(batch_size / (task + 1))
            batches = [dataset.sample_batch(batch_size) for dataset in self.train_sets[: task + 1]]
            self.learner.learn(*map(torch.cat, zip(*batches, strict=True)))
        else:
            self.learner.learn(*self.train_sets[task].sample_batch(batch_size))

    @torch.no_grad()
    def compute_metrics(self, step: int) -> Scores:
        model, task = self.learner.model, (step - 1) // self.period_steps
        batch = self.train_sets[task].sample_batch(128)
        scores = {"loss": get_bounded_loss(_compute_loss(model, *batch))}
        if step % self.period_steps == 0:
            for task_id, dataset in enumerate(self.test_sets[: task + 1], 1):
                batch = dataset.get_first(_CURVE_IMAGES)
                scores[f"task/{task_id}"] = _compute_accuracy(model, batch)
        return scores | self.learner.compute_metrics()

    def compute_scores(self) -> Scores:
        batches = (dataset.get_first() for dataset in self.test_sets)
        zero_shot = fmean(_compute_accuracy(self.learner.model, batch) for batch in batches)
        if not self._has_conflicts:
            return {"accuracy": zero_shot}
        tuning = [dataset.get_first(_CURVE_IMAGES // 4) for dataset in self.train_sets]
        compute_accuracy = partial(self._compute_few_shot, self._sample_contexts(2), tuning)
        rate = self.learner.select_recall_rate(lambda lr: -compute_accuracy(lr))
        tests = [dataset.get_first() for dataset in self.test_sets]
        few_shot = self._compute_few_shot(self._sample_contexts(_CONTEXT_COUNT), tests, rate)
        return {"zero_shot": zero_shot, "few_shot": few_shot, "recall_rate": rate}

    def state_dict(self) -> Tensors:
        return self.learner.state_dict()

    def _sample_contexts(self, count: int) -> Contexts:
        batch_size = self.settings.batch
        return [[task.sample_batch(batch_size) for _ in range(count)] for task in self.train_sets]

    def _compute_few_shot(self, contexts: Contexts, tests: list[Batch], rate: float) -> float:
        """Return the mean accuracy after adaptation to each context with learning rate `rate`."""
        return fmean(
            _compute_accuracy(self.learner.adapt_model(_compute_loss, rate, context), test)
            for task_contexts, test in zip(contexts, tests, strict=True)
            for context in task_contexts
        )


# The label of each digit (-1 excludes the digit), and the pixel permutation.
Transform = tuple[Tensor, Tensor | None]


def _sample_transforms(spec: TrialSpec) -> list[Transform]:
    tasks = range(spec.settings.tasks)
    if spec.experiment == "label-permuted":
        return [(torch.randperm(10), None) for _ in tasks]
    if spec.experiment == "permuted":
        return [(torch.arange(10), torch.randperm(32 * 32)) for _ in tasks]
    # As in van de Ven and Tolias, seed 0 pairs the digits in order and other seeds shuffle them.
    positions = torch.randperm(10) if spec.seed else torch.arange(10)
    return [(torch.where(positions // 2 == task, positions % 2, -1), None) for task in tasks]


def _build_datasets(
    images: Tensor, digits: Tensor, transforms: list[Transform]
) -> list[TaskDataset]:
    """Return one dataset per transform. All share `images`, padded to 32×32 if permuted."""
    images = (images if transforms[0][1] is None else pad(images, (2, 2, 2, 2))).flatten(1)
    datasets = []
    for label_of_digit, pixel_order in transforms:
        labels = label_of_digit[digits.long()].to(images.device)
        order = None if pixel_order is None else pixel_order.to(images.device)
        datasets.append(TaskDataset(images, labels, (labels >= 0).nonzero()[:, 0], order))
    return datasets
