"""The resource settings of a run after every `auto` has been resolved."""

from dataclasses import asdict, dataclass

from ugp.config.schema import Settings


@dataclass(frozen=True, kw_only=True)
class ResourcePlan:
    """Concrete values for the fields of `Settings` that accept `auto`."""

    actors: int
    envs_per_task: int  # in each actor
    predictor: str
    device: str
    threads: int
    queue_size: int
    max_lag: int
    max_threads: int = 0  # while actors are blocked; 0 keeps `threads` fixed

    def count_envs(self, settings: Settings) -> int:
        """Return the env count over all actors and tasks."""
        return self.actors * self.envs_per_task * settings.concurrent_task_count

    def apply_to(self, settings: Settings) -> Settings:
        """Return `settings` with these values, as checkpoints and `config.toml` record them."""
        values = asdict(self) | {"envs": self.count_envs(settings)}
        del values["envs_per_task"], values["max_threads"]
        return settings.model_copy(update=values)
