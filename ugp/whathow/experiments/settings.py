"""The settings of a trial. `presets.toml` lists which of them each method has.

The field names are the command's flags and the keys in `whathow.json`.
"""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from ugp.config.schema import (
    Fraction,
    Positive,
    Seed,
    StrictModel,
    Weight,
    define_setting,
    limit_range,
)
from ugp.config.value_types import CaseInsensitive, Count, Names, NormalizedName

EXPERIMENTS = ("label-permuted", "permuted", "split", "sine", "gaussians", "cifar10")


_define_flag = partial(define_setting, None)


class TrialSelection(StrictModel):
    """The trials to run, and their hardware."""

    preset: Annotated[Literal["smoke", "laptop", "paper"], NormalizedName] = define_setting(
        "laptop", "the scale"
    )
    methods: Names = _define_flag("the methods to run [all]")
    seeds: Annotated[Count, limit_range(100)] = _define_flag("the number of seeds [the preset's]")
    first_seed: Seed = define_setting(0, "the first seed")
    device: Annotated[Literal["auto", "cpu", "cuda"], CaseInsensitive] = define_setting(
        "auto", "the device of each trial"
    )
    threads: Annotated[Count, limit_range(64)] = define_setting(1, "CPU threads of each trial")


class TrialSettings(StrictModel):
    """The hyperparameters of a trial. A setting that the method does not have is None."""

    tasks: Annotated[Count, limit_range(1000)] = _define_flag("tasks in the sequence")
    iterations: Annotated[Count, limit_range(10**7)] = _define_flag("batches per task or GAN run")
    batch: Annotated[Count, Field(ge=2, le=4096)] = _define_flag("examples in a batch or a context")
    width: Annotated[Count, limit_range(4096)] = _define_flag("hidden units, or base channels")
    validation: bool = _define_flag("score on 10,000 held-out training images, for tuning")
    precision: Annotated[Literal["mixed", "float32"], CaseInsensitive] = _define_flag(
        "mixed computes in bfloat16 on hardware that has it"
    )
    rate: Positive = _define_flag("learning rate of Adam or SGD; in a GAN, the discriminator's")
    generator_rate: Positive = _define_flag("learning rate of a GAN's generator")
    strength: Weight = _define_flag("EWC's λ, or SI's c")
    decay: Fraction = _define_flag("online EWC's γ")
    fisher_samples: Annotated[Count, limit_range(60_000)] = _define_flag(
        "maximum examples per task for the Fisher information"
    )
    inner_rate: Positive = _define_flag("λ_in, the inner learning rate")
    inner_steps: Annotated[Count, limit_range(1000)] = _define_flag("k, the inner SGD steps")
    outer_rate: Positive = _define_flag("Reptile's step size towards the adapted weights")
    sigma: Positive = _define_flag("the initial σ")
    mean_rate: Positive = _define_flag("η_μ, the learning rate of μ")
    sigma_rate: Weight = _define_flag("η_σ, the learning rate of σ")
    samples: Annotated[Count, limit_range(100)] = _define_flag("J, the Monte Carlo samples")
    capped: bool = _define_flag("clamp σ to at most its initial value, unlike the paper")
    bins: Annotated[Count, Field(ge=2, le=1000)] = _define_flag("K-means bins for NDB and JSD")
    binned_images: Annotated[Count, limit_range(100_000)] = _define_flag("images for NDB and JSD")
    inception_images: Annotated[Count, Field(ge=0, le=100_000)] = _define_flag(
        "images for FID and IS; 0 disables both"
    )


class TrialSpec(StrictModel):
    """The definition of a trial: one method of one experiment on one seed."""

    experiment: str
    method: str
    seed: int
    settings: TrialSettings

    def __str__(self) -> str:
        return f"{self.method} (seed {self.seed})"
