"""The single-core cost of `WhatHow.learn`, against plain SGD and an unvectorised loop."""

import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.measurement import ResultCache, print_table
from ugp.runtime.process import prepare_process
from ugp.whathow.algorithm import WhatHow

_STEPS, _SAMPLES = 5, 10


def _build_mlp(widths: list[int], activation: type[nn.Module]) -> nn.Module:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _build_learner(model: nn.Module, loss: Any, vectorised: bool | None = None) -> WhatHow:
    return WhatHow(
        model,
        lambda f, inputs, targets: loss(f(inputs), targets),
        inner_rate=0.01,
        sigma=0.01,
        mean_rate=1,
        sigma_rate=1,
        inner_steps=_STEPS,
        samples=_SAMPLES,
        vectorised=vectorised,
    )


def _time_interleaved(candidate: Callable, reference: Callable, rounds: int) -> list[float]:
    """Return the median CPU seconds of each function, excluding one warm-up call."""
    seconds: list[list[float]] = [[], []]
    for _ in range(rounds + 1):
        for function, times in zip((candidate, reference), seconds, strict=True):
            start = time.process_time()
            function()
            times.append(time.process_time() - start)
    return [median(times[1:]) for times in seconds]


def _time_mnist(_: Path) -> list[float]:
    model, sgd_model = (_build_mlp([784, 1000, 1000, 10], nn.ReLU) for _copy in range(2))
    inputs, labels = torch.rand(128, 784), torch.randint(10, (128,))
    learner = _build_learner(model, functional.cross_entropy)
    optimiser = torch.optim.SGD(sgd_model.parameters(), lr=0.01)

    def run_sgd() -> None:
        for _step in range(_STEPS * (_SAMPLES + 1)):
            optimiser.zero_grad()
            functional.cross_entropy(sgd_model(inputs), labels).backward()
            optimiser.step()

    return _time_interleaved(lambda: learner.learn(inputs, labels), run_sgd, rounds=5)


def _time_sine(_: Path, width: int, activation: type[nn.Module]) -> list[float]:
    x = torch.linspace(-5, 5, 64)[:, None]
    y = x.sin()
    models = [_build_mlp([1, width, width, 1], activation) for _copy in range(2)]
    default = _build_learner(models[0], functional.mse_loss)
    looped = _build_learner(models[1], functional.mse_loss, vectorised=False)
    return _time_interleaved(lambda: default.learn(x, y), lambda: looped.learn(x, y), rounds=50)


def run_benchmark(results: ResultCache) -> None:
    prepare_process()
    torch.set_num_threads(1)
    rows = []
    cases: dict[str, tuple[Any, ...]] = {
        "784-1000-1000-10": ("55 steps of plain SGD", _time_mnist),
        "1-40-40-1, ReLU": ("a loop over the samples", _time_sine, 40, nn.ReLU),
        "1-64-64-1, tanh": ("a loop over the samples", _time_sine, 64, nn.Tanh),
    }
    for name, (reference_name, *arguments) in cases.items():
        candidate, reference = results.measure(f"whathow/{name}", *arguments)
        ratio = f"{candidate / reference:.2f}"
        rows.append(
            [name, f"{1000 * candidate:.1f}", reference_name, f"{1000 * reference:.1f}", ratio]
        )
    print_table(["Network", "learn, ms", "Reference", "ms", "Ratio"], rows)
