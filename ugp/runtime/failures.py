"""How the failures of actors and services are described."""

from typing import Literal, NamedTuple

from ugp.errors import FailedError
from ugp.runtime.cluster import get_application_error
from ugp_envs.errors import InvalidEnvOutputError


class ServiceLostError(FailedError):
    """The learner or a predictor died or hung. The run restarts from its last checkpoint."""


class ServiceCrashedError(ServiceLostError):
    """The learner or a predictor raised an exception, which may well recur."""


class ActorFailure(NamedTuple):
    """Why an actor stopped. `crashed` means an exception, and `cause` is then its traceback."""

    actor_id: int
    kind: Literal["died", "hung", "crashed", "invalid_output"]
    cause: str

    @classmethod
    def from_error(cls, actor_id: int, error: Exception) -> "ActorFailure":
        """Classify an error that `ray.get` raised."""
        cause = get_application_error(error)
        if isinstance(cause, InvalidEnvOutputError):
            return cls(actor_id, "invalid_output", str(cause))
        return cls(actor_id, "crashed" if cause else "died", str(error))
