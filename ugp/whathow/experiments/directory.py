"""An experiment's output directory: its plan, a file for each trial, and TensorBoard logs."""

from dataclasses import replace
from pathlib import Path

from ugp.config.loading import read_stored
from ugp.storage.atomic_io import write_atomically
from ugp.storage.directory import OutputDirectory
from ugp.storage.tensor_file import read_tensor_file, write_tensor_file
from ugp.whathow.experiments.planning import PLAN_FORMAT, ExperimentPlan
from ugp.whathow.experiments.progress import TrialProgress
from ugp.whathow.experiments.settings import TrialSpec

_TRIAL_FORMAT = 1
# The key in a trial file's metadata, and the field of the trial's progress that it stores.
_FIELD_BY_KEY = {"step": "step", "steps": "total_steps", "seconds": "seconds", "curve": "curve"}
_FIELD_BY_KEY |= {"hardware": "hardware", "scores": "scores", "diverged": "diverged"}


class ExperimentDirectory(OutputDirectory):
    marker_name = "whathow.json"
    output_names = ("results.csv", "report.html", "trials", "tensorboard", "study.json")

    def read_plan(self) -> ExperimentPlan:
        return read_stored(self.path / self.marker_name, ExperimentPlan, PLAN_FORMAT)

    def write_plan(self, plan: ExperimentPlan) -> None:
        text = plan.model_dump_json(indent=2, exclude_none=True, by_alias=True)
        write_atomically(self.path / self.marker_name, text.encode())

    def get_tensorboard_path(self, spec: TrialSpec) -> Path:
        return self.path / "tensorboard" / spec.method / f"seed-{spec.seed}"

    def read_trial(self, spec: TrialSpec) -> TrialProgress:
        if not (path := self._get_trial_path(spec)).exists():
            return TrialProgress()
        record, arrays = read_tensor_file(path, _TRIAL_FORMAT, "rerun that trial")
        return TrialProgress(**{_FIELD_BY_KEY[key]: record[key] for key in record}, arrays=arrays)

    def read_trial_summary(self, spec: TrialSpec) -> TrialProgress:
        """Return the trial's progress with only its figure data in `arrays`.

        The weights of all trials together would not fit in memory.
        """
        progress = self.read_trial(spec)
        figure_data = {
            name.removeprefix("exhibits/"): array
            for name, array in progress.arrays.items()
            if name.startswith("exhibits/")
        }
        return replace(progress, arrays=figure_data)

    def write_trial(self, spec: TrialSpec, progress: TrialProgress) -> None:
        (path := self._get_trial_path(spec)).parent.mkdir(parents=True, exist_ok=True)
        record = {key: getattr(progress, field) for key, field in _FIELD_BY_KEY.items()}
        write_tensor_file(path, _TRIAL_FORMAT, record, progress.arrays)

    def _get_trial_path(self, spec: TrialSpec) -> Path:
        return self.path / "trials" / spec.method / f"seed-{spec.seed}.safetensors"
