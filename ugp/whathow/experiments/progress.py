"""The progress of a trial, which passes from chunk to chunk through the trial's file."""

from dataclasses import dataclass, field

from ugp.data.messages import Arrays


@dataclass(kw_only=True)
class TrialProgress:
    """The state of a trial after `step` steps. `directory.py` maps these fields to stored keys."""

    step: int = 0
    total_steps: int = 1
    seconds: float = 0.0
    hardware: str = ""
    curve: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    scores: dict[str, float] | None = None
    diverged: str | None = None
    # The full training state; after the trial has ended, only the model and the figure data.
    arrays: Arrays = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return self.scores is not None or self.diverged is not None

    @property
    def fraction_done(self) -> float:
        """The completed fraction of the trial, from 0 to 1."""
        return 1 if self.has_ended else self.step / self.total_steps
