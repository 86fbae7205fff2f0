"""Every setting, declared once. The TOML schema, the flags and --help all come from here."""

import json
import math
import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Protocol, get_args

import tomli_w
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from ugp.config.value_types import (
    CaseInsensitive,
    Count,
    Names,
    NormalizedName,
    Options,
    Real,
    allow_user_class,
)
from ugp.errors import BadInputError

Auto = Annotated[Literal["auto"], CaseInsensitive]
Adaptive = Annotated[Literal["adaptive"], CaseInsensitive]
Positive = Annotated[Real, Field(gt=0)]
Weight = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Seed = Annotated[Count, Field(ge=0, lt=2**63)]
Quantity = Annotated[Count, Field(ge=1, le=10**15)]
ProtocolName = Annotated[
    Literal["sticky", "deterministic", "noop", "cora", "machado"], CaseInsensitive
]
EpisodeCount = Annotated[Count, Field(ge=1, le=1_000_000)]
ActionSelection = Annotated[
    Literal["sample", "sharpened", "epsilon-greedy", "near-best"], CaseInsensitive
]
PredictorName = Annotated[Literal["auto", "local", "shared", "central"], CaseInsensitive]
ObservationMode = Annotated[Literal["native", "both", "detect", "image"], CaseInsensitive]
UpdateRuleName = Literal["gradient", "what-how", "reptile"]
RecipeName = Literal["small", "large"]
TrunkName = Literal["columns", "paper", "nature", "impala", "mlp"]
LossName = Literal["advantage", "vtrace", "ga3c", "ppo", "sac"]
MethodName = Literal[
    "none",
    "clear",
    "clear-original",
    "ewc",
    "online-ewc",
    "l2",
    "lwf",
    "mas",
    "packnet",
    "progress-compress",
    "si",
]
PlasticityName = Literal["none", "redo", "continual-backprop", "shrink-perturb", "l2-init"]
FIRST_PHASE_METHODS = ("clear-original", "packnet", "si")  # they record a task while it is trained

# The user-facing names of fields whose own names are Python keywords.
SPELLINGS = {"source": "from"}

MAX_TASKS = 128
_DEFAULT_STEPS = 2_000_000
_STATE_SIZE, _RECALL_LENGTH = 128, 16
_MIN_VISIT_LENGTH = 256
_MAX_ENVS_PER_ACTOR = 1024
_MAX_STEPS_PER_ROLLOUT = 2**16


def limit_range(limit: int) -> Any:
    return Field(ge=1, le=limit)


def define_setting(default: Any, description: str) -> Any:
    return Field(default, description=description)


ActorCount = Annotated[Count, limit_range(4096)] | Auto


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class TaskDefinition(StrictModel):
    """A `[define.NAME]` table. The field names are stored keys."""

    id: str
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)  # for `gymnasium.make`
    attributes: dict[str, JsonValue] = Field(default_factory=dict)  # of the unwrapped env
    wrappers: tuple[Annotated[str, allow_user_class()], ...] = ()  # innermost first
    score: str = ""  # the `info` key that replaces the return as an episode's score


DefinitionName = Annotated[str, Field(pattern=r"^\w[\w.-]{0,99}$")]


def _validate_definitions(tables: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Return plain dicts, so that a stored table compares equal to a requested one."""
    parsed = (
        TypeAdapter(dict[DefinitionName, TaskDefinition]).validate_python(tables) if tables else {}
    )
    return handler({name: json.loads(one.model_dump_json()) for name, one in parsed.items()})


Definitions = Annotated[dict[str, dict[str, Any]], WrapValidator(_validate_definitions)]


class _Counters(Protocol):
    steps: int
    episodes: int
    seconds: float


class Budget(StrictModel):
    """When a run ends."""

    steps: Quantity | None = define_setting(
        None, "env steps to train on, summed over tasks [2M, or by the spaces]"
    )
    episodes: Quantity | None = define_setting(None, "episodes to train on, summed over tasks")
    minutes: Positive | None = define_setting(None, "minutes to train for")

    @model_validator(mode="before")
    @classmethod
    def _require_one_unit(cls, values: dict[str, Any]) -> dict[str, Any]:
        units = [unit for unit in Budget.model_fields if values.get(unit) is not None]
        if len(units) > 1:
            raise ValueError(f"give one budget, not {' and '.join(units)}")
        return values if units else values | {"steps": _DEFAULT_STEPS}

    def is_exhausted(self, counters: _Counters) -> bool:
        return self.compute_progress(counters) >= 1

    def compute_progress(self, counters: _Counters) -> float:
        """Return the fraction of the budget that `counters` have used."""
        if self.episodes:
            return counters.episodes / self.episodes
        if self.minutes:
            return counters.seconds / (60 * self.minutes)
        return counters.steps / (self.steps or _DEFAULT_STEPS)

    def describe_budget(self) -> str:
        if self.minutes:
            return f"{self.minutes:g} minutes"
        return f"{self.episodes:,} episodes" if self.episodes else f"{self.steps:,} steps"


class Experiment(StrictModel):
    """The tasks and the learning algorithm."""

    tasks: Annotated[Names, Field(min_length=1, max_length=MAX_TASKS)] = define_setting(
        ("SpaceInvaders", "DemonAttack"),
        "Atari games, Gymnasium ids or MODULE:NAME, to learn at once",
    )
    define: Definitions = define_setting({}, "tasks derived from Gymnasium envs; not a flag")
    schedule: Annotated[Literal["joint", "sequential", "random"], CaseInsensitive] = define_setting(
        "joint", "all tasks at once, or a stream of one at a time, in a cycle or at random"
    )
    task_steps: Annotated[Count, Field(ge=1000, le=10**15)] = define_setting(
        100_000, "in a stream, the steps between two switches of the task"
    )
    task_labels: Annotated[Literal["given", "hidden"], CaseInsensitive] = define_setting(
        "given", "in a stream, hidden makes the agent infer the task and its switches"
    )
    max_heads: Annotated[Count, limit_range(MAX_TASKS)] = define_setting(
        16, "with hidden labels, the most tasks that the agent tells apart; 1 detects no change"
    )
    protocol: ProtocolName = define_setting(
        "sticky", "the Atari emulator's settings and preprocessing"
    )
    full_action_set: bool = define_setting(False, "all 18 Atari actions, under any protocol")
    protocol_version: Annotated[Count, limit_range(2)] = define_setting(
        2, "of the deterministic protocol; 1 skips 4 frames in every game and subsamples the screen"
    )
    observations: ObservationMode = define_setting(
        "native",
        "both also gives an image trunk a grey copy of a picture; detect makes a picture grey "
        "84x84 and all else one vector; image takes any bounded Box of 2 or 3 axes for a picture "
        "[both, for a picture beside Atari; detect, for a picture and an explicit image trunk]",
    )
    seed: Seed = define_setting(0, "seeds the weights, the envs and the actions")
    preset: Annotated[Literal["default", "paper"], CaseInsensitive] = define_setting(
        "default", "starting values for all settings; paper is GA3C as Ribeiro et al. ran it"
    )
    recipe: Annotated[RecipeName, CaseInsensitive] = define_setting(
        "small", "the size of the agent's defaults [large, for a long Atari run on a GPU]"
    )
    trunk: Annotated[TrunkName | str, allow_user_class(*get_args(TrunkName))] = define_setting(
        "columns", "the network that all tasks share; vectors get mlp"
    )
    layers: Annotated[Literal["modern", "ga3c"], CaseInsensitive] = define_setting(
        "modern", "how the trunk scales inputs, pads, initialises and normalises"
    )
    core: Annotated[Literal["none", "gru"], CaseInsensitive] = define_setting(
        "none", "the memory between the trunk and the heads"
    )
    heads: Annotated[Literal["separate", "shared"], CaseInsensitive] = define_setting(
        "separate", "shared gives all tasks one head, which can also act in unseen tasks"
    )
    burn_in: Annotated[Count, Field(ge=0, le=1024)] = define_setting(
        4, "with a core, the earlier steps that refresh a replayed rollout's stored state"
    )
    loss: Annotated[LossName | str, allow_user_class(*get_args(LossName))] = define_setting(
        "advantage", "the objective; advantage is dueling off-policy Q(lambda) [by the spaces]"
    )
    update_rule: Annotated[UpdateRuleName, NormalizedName] = define_setting(
        "gradient", "an optimiser's step, or He et al.'s Algorithm 1; reptile keeps its sigma fixed"
    )
    inner_steps: Annotated[Count, limit_range(1000)] = define_setting(
        4, "what-how and reptile: steps of SGD on each batch"
    )
    inner_rate: Positive = define_setting(0.02, "what-how and reptile: the size of those steps")
    meta_rate: Positive = define_setting(
        1.0, "what-how and reptile: the mean's initial step towards the adapted weights"
    )
    sigma: Positive = define_setting(
        0.01, "what-how: the initial standard deviation of each weight"
    )
    sigma_rate: Weight = define_setting(0.1, "what-how: sigma's learning rate, times sigma squared")
    optimiser: Annotated[Literal["adam", "rmsprop"], CaseInsensitive] = define_setting(
        "adam", "rmsprop is TensorFlow's, with epsilon 0.1 inside the root"
    )
    learning_rate: Positive = define_setting(1e-3, "the optimiser's step size")
    cooldown: Fraction = define_setting(
        0.3, "the final fraction of the budget, over which the learning rate decays to 0"
    )
    discount: Annotated[Real, Field(ge=0, lt=1)] = define_setting(0.99, "gamma")
    trace_decay: Fraction = define_setting(0.8, "lambda of the returns, except ga3c's")
    temperature: Positive = define_setting(
        0.35, "advantage loss: the median action is exp(-1/this) as likely as the best"
    )
    epsilon: Fraction = define_setting(0.02, "advantage loss: the probability of a uniform action")
    entropy_weight: Weight = define_setting(
        0.01, "of the entropy bonus, in the ppo, vtrace and ga3c losses"
    )
    novelty_weight: Weight = define_setting(0.0, "of the reward bonus for rarely seen frames")
    clip_range: Positive = define_setting(0.2, "ppo loss: how far a probability ratio may leave 1")
    target_rate: Annotated[Real, Field(gt=0, le=1)] = define_setting(
        0.1, "sac loss: the step of the target critics towards the critics, in each update"
    )
    value_weight: Weight = define_setting(0.5, "of the squared value error")
    advantage_weight: Weight = define_setting(
        4.0, "of the squared advantage error, in the advantage loss"
    )
    max_gradient_norm: Weight = define_setting(1.0, "gradient clipping threshold; 0 for none")
    balance_tasks: bool = define_setting(
        False, "whether the tasks' losses are weighted for equal gradients in the trunk"
    )
    life_ends_return: bool = define_setting(
        True, "whether a lost life ends the return (never the episode)"
    )
    rollout_length: Annotated[Count, limit_range(1024)] = define_setting(
        16, "steps of a rollout (t_max)"
    )
    batch_size: Annotated[Count, limit_range(32_768)] = define_setting(
        192, "steps in an update, rounded up to whole rollouts of each task"
    )
    reuse: Annotated[Count, limit_range(64)] = define_setting(
        3, "the replay ratio: mean updates that each step is used in"
    )
    replay_steps: Annotated[Count, limit_range(1_000_000)] = define_setting(
        100_000, "the replay buffer's capacity in steps; for ppo, the steps in an iteration"
    )
    plasticity: Annotated[PlasticityName | str, allow_user_class(*get_args(PlasticityName))] = (
        define_setting("none", "the method that keeps the network able to learn")
    )
    plasticity_options: Options = define_setting({}, "options of the plasticity method")
    synchronous: bool = define_setting(
        False, "actors and learner take turns, so that a seed gives identical runs"
    )
    evaluation_actions: ActionSelection = define_setting(
        "sample",
        "sample the policy; sample its cube, or be greedy, each with epsilon 0.01; or uniform "
        "within 0.1 of the most probable",
    )

    @property
    def protocol_id(self) -> str:
        """The argument of `ugp_envs.atari.get_protocol` for this experiment."""
        is_version_1 = (self.protocol, self.protocol_version) == ("deterministic", 1)
        name = "deterministic-v1" if is_version_1 else self.protocol
        return f"{name}+full" if self.full_action_set else name

    @property
    def is_stream(self) -> bool:
        return self.schedule != "joint"

    @property
    def detects_changes(self) -> bool:
        return self.task_labels == "hidden" and self.max_heads > 1

    @property
    def min_visit_length(self) -> int:
        """The steps of each env that the change detector needs to detect a task and to model it."""
        return max(_MIN_VISIT_LENGTH, 4 * self.rollout_length)

    @property
    def concurrent_task_count(self) -> int:
        """The number of tasks in a rollout and in a batch."""
        return 1 if self.is_stream else len(self.tasks)

    @property
    def new_segment_count(self) -> int:
        """The number of new segments (one env's part of a rollout) per task in a batch."""
        segment_steps = self.rollout_length * self.concurrent_task_count
        return math.ceil(self.batch_size / (self.reuse * segment_steps))

    @property
    def segment_count(self) -> int:
        """The number of segments per task in a batch."""
        return self.new_segment_count * self.reuse

    @property
    def has_epochs(self) -> bool:
        return self.loss == "ppo"

    @property
    def iteration_segment_count(self) -> int:
        """With epochs, the segments per task in an iteration: a whole number of batches."""
        batch_steps = self.new_step_count * self.reuse
        return math.ceil(self.replay_steps / batch_steps) * self.segment_count

    @property
    def state_size(self) -> int:
        """The size of the core's recurrent state, or 0 without one."""
        return _STATE_SIZE if self.core == "gru" else 0

    @property
    def burn_in_steps(self) -> int:
        return self.burn_in if self.state_size else 0

    @property
    def recall_length(self) -> int:
        """The observations in a sequence that a retention method stores."""
        return _RECALL_LENGTH if self.state_size else 1

    @property
    def new_step_count(self) -> int:
        """The number of steps in a batch that are not replayed."""
        return self.new_segment_count * self.rollout_length * self.concurrent_task_count


class Continuation(StrictModel):
    """The agent that a run starts from, and the method that retains its old tasks."""

    source: Annotated[str, Field(min_length=1)] | None = define_setting(
        None, "the run directory or checkpoint to start from"
    )
    retention: Annotated[MethodName | str, allow_user_class(*get_args(MethodName))] = (
        define_setting("clear", "the method that retains old tasks")
    )
    retention_options: Options = define_setting({}, "options of the retention method")
    recall_steps: Annotated[Count, limit_range(10_000_000)] = define_setting(
        30_000, "steps run in each old task first, to collect observations for ewc and clear"
    )
    ewc_lambda: Weight | Auto = define_setting(
        "auto", "lambda in EWC's loss term, (lambda/2) F (w - w*)^2; auto normalises the penalty"
    )
    fisher_states: Annotated[Count, limit_range(100_000)] = define_setting(
        2000, "observations that EWC's Fisher is estimated on, over all tasks"
    )
    fisher_decay: Fraction = define_setting(
        0.95, "the factor on online-ewc's earlier Fisher at each phase"
    )
    lwf_weight: Weight = define_setting(1.0, "of lwf's distillation loss")
    policy_cloning: Weight = define_setting(0.1, "the weight of clear's policy loss")
    value_cloning: Weight = define_setting(0.05, "the weight of clear's value loss")
    clear_states: Annotated[Count, limit_range(32_768)] = define_setting(
        32, "stored observations in an update, rounded up to equal shares of old tasks"
    )
    clear_megabytes: Annotated[Real, Field(ge=0.1, le=1000)] = define_setting(
        64.0, "the capacity of clear's store, over all tasks"
    )

    @property
    def uses_ewc_lambda(self) -> bool:
        return self.retention in ("ewc", "online-ewc") and self.ewc_lambda != "auto"


def needs_no_source(retention: str) -> bool:
    return retention in FIRST_PHASE_METHODS or ":" in retention


class EvaluationSchedule(StrictModel):
    """How a run is evaluated while it trains."""

    evaluated: Annotated[Literal["old", "all", "none"], CaseInsensitive] = define_setting(
        "old", "the tasks to evaluate; old ones are those that the run does not train on"
    )
    evaluations: Annotated[Count, limit_range(1000)] = define_setting(
        10, "the number of evaluations after step 0, evenly spaced over the budget"
    )
    evaluation_episodes: EpisodeCount = define_setting(
        5, "episodes of each task in an intermediate evaluation"
    )
    final_episodes: EpisodeCount = define_setting(
        30, "episodes of each task in the first and the last evaluation"
    )
    stall_steps: Annotated[Count, Field(ge=0, le=10**9)] | Adaptive = define_setting(
        "adaptive", "cuts old tasks' intermediate episodes after this many idle steps; 0 for never"
    )

    def has_evaluations(self, old_tasks: Sequence[str]) -> bool:
        return self.evaluated == "all" or (self.evaluated == "old" and bool(old_tasks))


class Resources(StrictModel):
    """How a run uses the cluster."""

    actors: ActorCount = define_setting(
        "auto", "actor processes; a core each is requested from an autoscaler"
    )
    envs: Annotated[Count, limit_range(2**17)] | Auto = define_setting(
        "auto", "total envs, rounded up so that each actor has equally many of each task"
    )
    predictor: PredictorName = define_setting(
        "auto", "a network in each actor, one in the learner's process, or GA3C's Ray actor"
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], CaseInsensitive] = define_setting(
        "auto", "where the learner and a central predictor run"
    )
    precision: Annotated[Literal["mixed", "float32"], CaseInsensitive] = define_setting(
        "mixed", "mixed runs the trunk in bfloat16 on hardware that has it"
    )
    threads: Annotated[Count, limit_range(256)] | Auto = define_setting(
        "auto", "the learner's CPU threads"
    )
    queue_size: Annotated[Count, limit_range(4096)] | Auto = define_setting(
        "auto", "the capacity of the learner's rollout queue"
    )
    max_lag: Annotated[Count, Field(ge=0, le=10**9)] | Auto = define_setting(
        "auto", "steps whose policy is more than this many updates old are dropped"
    )
    hang_seconds: Positive = define_setting(
        60.0, "the timeout for an unresponsive actor or evaluation"
    )
    checkpoint_seconds: Positive = define_setting(60.0, "the time between checkpoints")
    keep_checkpoints: Quantity = define_setting(3, "the number of latest checkpoints to keep")


class Settings(Resources, EvaluationSchedule, Continuation, Experiment, Budget):
    """All the settings of a training run."""

    @property
    def has_retention(self) -> bool:
        """Whether the `Continuation` settings apply."""
        return bool(self.source) or self.is_stream or needs_no_source(self.retention)

    def check_layout(self) -> None:
        """Raise if `envs` and `actors` are numbers and exceed the limits of one actor.

        Also raise for a setting that would make a `synchronous` run depend on timing.
        """
        if self.synchronous and self.minutes:
            raise BadInputError(
                "a synchronous run needs a budget in steps or episodes, not minutes"
            )
        if self.synchronous and self.predictor in ("shared", "central"):
            raise BadInputError(
                f"a {self.predictor} predictor is never synchronous; use --predictor local"
            )
        if self.predictor == "shared" and sys.platform != "linux":
            raise BadInputError("a shared predictor needs Linux; use --predictor local")
        if self.detects_changes:
            env_count = max(8, 0 if self.envs == "auto" else self.envs)
            if self.task_steps < (minimum := env_count * self.min_visit_length):
                raise BadInputError(
                    f"with hidden labels, task_steps must be at least {minimum:,}, so that a task "
                    f"is modelled before it ends, got {self.task_steps:,}; raise it, or lower envs"
                )
        if "auto" in (self.envs, self.actors):
            return
        limit = min(_MAX_ENVS_PER_ACTOR, _MAX_STEPS_PER_ROLLOUT // self.rollout_length)
        task_count = self.concurrent_task_count
        envs_per_task = math.ceil(int(self.envs) / (int(self.actors) * task_count))
        if (env_count := envs_per_task * task_count) > limit:
            raise BadInputError(
                f"each actor would hold {env_count:,} envs, and {limit:,} is the most at "
                f"rollout_length {self.rollout_length}; use fewer envs or more actors"
            )

    def to_toml(self) -> str:
        unused = set() if self.has_retention else set(Continuation.model_fields)
        unused |= {name for name, value in self if value == {}}
        values = self.model_dump(exclude=unused, exclude_none=True)
        return tomli_w.dumps({SPELLINGS.get(name, name): value for name, value in values.items()})


class TaskSelection(StrictModel):
    """A subset of a stored agent's tasks."""

    tasks: Annotated[Names, Field(min_length=1, max_length=MAX_TASKS)] | None = define_setting(
        None, "which of the agent's tasks [all]"
    )


class ExportOptions(TaskSelection):
    format: Annotated[Literal["onnx", "rlmodule"], CaseInsensitive] = define_setting(
        "onnx", "one ONNX file, or a directory that RLlib loads"
    )


class EpisodeOptions(TaskSelection):
    """The episodes that a stored agent runs."""

    protocol: ProtocolName | None = define_setting(None, "the Atari protocol [that of training]")
    seed: Seed = define_setting(0, "seeds the episodes and the actions")
    evaluation_actions: ActionSelection | None = define_setting(
        None, "how actions are selected from the policy [the run's setting]"
    )
    infer_task: bool = define_setting(False, "the agent infers the task, and is not given it")


class EvaluationOptions(EpisodeOptions):
    """The options of `ugp evaluate`."""

    episodes: EpisodeCount = define_setting(100, "episodes of each task")


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "episodes": 150_000,
        "protocol": "deterministic",
        "trunk": "paper",
        "layers": "ga3c",
        "loss": "ga3c",
        "optimiser": "rmsprop",
        "learning_rate": 3e-4,
        "cooldown": 0.0,
        "discount": 0.99,
        "entropy_weight": 0.01,
        "value_weight": 0.5,
        "max_gradient_norm": 0.0,
        "life_ends_return": False,
        "rollout_length": 5,
        "batch_size": 128,
        "reuse": 1,
        "evaluation_actions": "near-best",
        "precision": "float32",
        "envs": 24,
        "predictor": "central",
        "retention": "ewc",
        "ewc_lambda": 100.0,
        "recall_steps": 100_000,
    },
}
