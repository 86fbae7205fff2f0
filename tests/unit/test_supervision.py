"""The control path of a run, from `execute_run` down to the actor pool, on fake actors."""

import logging
import queue
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.fake_ray import HANG, FakeRay, raise_remotely
from tests.learners import make_settings
from ugp.errors import BadInputError, DivergedError, FailedError
from ugp.runtime import driver, supervisor
from ugp.runtime.failures import ActorFailure
from ugp.runtime.interrupts import StopEvent
from ugp.runtime.learner_service import SliceResult
from ugp.runtime.rollout_fetcher import RolloutFetcher
from ugp.storage.checkpoint import Counters
from ugp_envs.errors import InvalidEnvOutputError

AUTO = dict.fromkeys(["actors", "envs", "threads", "queue_size", "max_lag", "device"], "auto")


@dataclass
class FakeRun:
    """Has the members of `Run` that the runtime reads. `saved` stands for the checkpoint files."""

    settings: object
    directory: object
    saved: list = field(default_factory=list)
    env_construction_seconds: float = 0.0
    resumed: object = None
    source: object = None
    listener = None
    known_specs: dict = field(default_factory=dict)
    stored_specs: dict = field(default_factory=dict)
    episodes: object = field(default_factory=Mock)
    launched: float = 0.0
    trained: bool = False

    @property
    def step(self):
        return self.resumed.counters.steps if self.resumed else 0

    def reload(self):
        if not self.saved:
            return self
        return replace(self, resumed=self.saved[-1], source=None)


class Simulation:
    """Runs the real driver, supervisor, actor pool and rollout fetcher on `FakeRay`.

    The fake learner makes one step per 0.5 s slice. `events` maps a step to a function that is
    called when training first reaches it, and `history` has the plan and actor count of each step.
    """

    def __init__(self, monkeypatch, tmp_path):
        self.ray, self.events, self.history = FakeRay(monkeypatch), {}, {}
        self.directory = SimpleNamespace(path=tmp_path, has_pending_evaluation=False)
        self.stop, self.saved = StopEvent(), []
        self.ray.methods |= {
            "Actor.prepare": lambda *_: {"Catch": "spec"},
            "Actor.collect": lambda *_: "rollout",
            "initialize": lambda _, code, use_gpu: ("cuda" if use_gpu else "cpu", 2**35),
            "LearnerService.prepare": self._prepare_learner,
            "start": lambda *_: self._create_checkpoint(),
            "get_recall_quotas": lambda _: {},
            "train": self.train_slice,
        }
        with_clock = partial(supervisor.TrainingSupervisor, clock=self.ray.get_time)
        monkeypatch.setattr(supervisor, "TrainingSupervisor", with_clock)
        pool = Mock(errors={}, finish=lambda stop: {})
        monkeypatch.setattr(supervisor, "start_recall_jobs", lambda *_, **__: pool)
        monkeypatch.setattr(driver, "AsyncEvaluator", Mock())
        monkeypatch.setattr(driver, "Recorder", self._create_recorder)
        monkeypatch.setattr(self.stop, "wait", self._sleep)

    def run(self, steps, *, source=None, env_construction_seconds=0, capacity=None, **changes):
        settings = make_settings(**AUTO | {"steps": steps, "envs": 4} | changes)
        run = FakeRun(settings, self.directory, self.saved, env_construction_seconds, source=source)
        capacity = capacity or self.ray.get_capacity()
        try:
            return driver.execute_run(run, capacity, Mock(), self.stop)[1]
        finally:
            assert not any(actor.is_alive for actor in self.ray.actors), "an actor leaked"

    def get_actor_count(self, step):
        return self.history[step][1].actor_count

    def train_slice(self, learner, seconds, checkpoint, update):
        self.ray.time += seconds
        self._sources += update.joined
        for source in update.joined:
            self._fetcher.new_sources.put(source)
        failures = []
        if self._sources:
            self._fetcher.poll_actors()
            failures = [self._fetcher.failures.get() for _ in range(self._fetcher.failures.qsize())]
        failed_ids = {failure.actor_id for failure in failures}
        self._sources = [source for source in self._sources if source.actor_id not in failed_ids]
        self._steps = min(self._steps + bool(seconds), self._settings.steps)
        self.history[self._steps] = self._plan, update, learner.node_id
        self.events.pop(self._steps, lambda: None)()
        report = SimpleNamespace(
            counters=Counters(steps=self._steps),
            finished=self._steps == self._settings.steps,
            is_evaluation_point=False,
            checkpoint=self._create_checkpoint() if checkpoint else None,
        )
        return SliceResult(report, failures, None)

    def _prepare_learner(self, _, settings, plan, specs, resumed, source, rollout_timeout):
        self._settings, self._plan, self._sources = settings, plan, []
        self._steps = resumed.counters.steps if resumed else 0
        self._fetcher = RolloutFetcher(lambda rollout: rollout, rollout_timeout, self.ray.get_time)
        self._fetcher.rollouts = queue.Queue()

    def _create_checkpoint(self):
        return SimpleNamespace(counters=Counters(steps=self._steps))

    def _create_recorder(self, directory, episodes, start, listener):
        def record(report, **_):
            if report.checkpoint:
                self.saved.append(report.checkpoint)

        self.saved.append(start)
        return Mock(record=record, steps_per_second=0)

    def _sleep(self, seconds):
        self.ray.time += seconds


@pytest.fixture
def simulation(monkeypatch, tmp_path):
    monkeypatch.setattr(logging.getLogger("ugp"), "propagate", True)  # for caplog
    simulation = Simulation(monkeypatch, tmp_path)
    simulation.first_node = simulation.ray.add_node(cores=2)
    return simulation


def fail_first_calls(simulation, method, count, failure):
    """Make the first `count` calls of `method` hang (HANG), or raise the exception `failure`."""
    original, calls = simulation.ray.methods.get(method), []

    def call(actor, *arguments, **keywords):
        calls.append(simulation.ray.time)
        if len(calls) <= count:
            return HANG if failure is HANG else raise_remotely(failure)
        return original and original(actor, *arguments, **keywords)

    simulation.ray.methods[method] = call
    return calls


def test_a_dead_actor_is_replaced_without_a_restart(simulation, caplog):
    simulation.events[20] = lambda: simulation.ray.kill(simulation.ray.find_actors("Actor")[0])
    assert simulation.run(40).steps == 40
    assert min(map(simulation.get_actor_count, range(20, 30))) == 1
    assert simulation.get_actor_count(40) == 2
    assert caplog.messages.count("Actor 0 died; replacing it.") == 1
    assert "Restarting" not in caplog.text


@pytest.mark.parametrize(("construction_seconds", "timeout"), [(0, 10.8), (13, 36.8)])
def test_a_hung_actor_is_replaced_after_its_timeout(simulation, construction_seconds, timeout):
    """The timeout is hang_seconds, 20 ms for each of 40 steps, and twice the construction time."""
    times = {}

    def hang_actor():
        simulation.ray.find_actors("Actor")[0].is_hung, times["hung"] = True, simulation.ray.time

    def kill_actor(actor):
        times.setdefault("killed", simulation.ray.time)
        actor.is_alive = False

    simulation.events[10] = hang_actor
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ray.kill", kill_actor)
        simulation.run(
            120, hang_seconds=10, rollout_length=20, env_construction_seconds=construction_seconds
        )
    assert timeout < times["killed"] - times["hung"] < timeout + 3
    assert simulation.get_actor_count(120) == 2


@pytest.mark.parametrize(("measured_seconds", "starts"), [(13, True), (0, False)])
def test_the_startup_timeout_covers_slow_constructors(simulation, measured_seconds, starts):
    def construct_envs(actor, *_):
        actor.ready_time = simulation.ray.time + 16 * 13
        return HANG

    def wait_with_slow_actors(calls, **options):
        for call in calls:
            ready_time = vars(call.actor).get("ready_time")
            if call.method == "prepare" and ready_time and simulation.ray.time > ready_time:
                call.result, call.actor.is_hung = {"Catch": "spec"}, False
        return simulation.ray.wait(calls, **options)

    simulation.ray.methods["Actor.prepare"] = construct_envs
    run = partial(simulation.run, 5, tasks=["Catch"], envs=32, hang_seconds=20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ray.wait", wait_with_slow_actors)
        if starts:
            assert run(env_construction_seconds=measured_seconds).steps == 5
        else:
            with pytest.raises(FailedError, match=r"5 new actors failed in a row\. The last hung"):
                run(env_construction_seconds=measured_seconds)


def test_actors_that_always_crash_end_the_run_after_saving(simulation):
    simulation.events[10] = partial(
        fail_first_calls, simulation, "Actor.collect", 99, KeyError("x")
    )
    with pytest.raises(FailedError, match=r"(?s)5 new actors failed in a row.*KeyError\('x'\)"):
        simulation.run(1000)
    assert simulation.saved[-1].counters.steps == max(simulation.history) > 10


def test_occasional_crashes_never_end_the_run(simulation, caplog):
    for step in range(150, 1900, 150):
        simulation.events[step] = partial(
            fail_first_calls, simulation, "Actor.collect", 2, KeyError()
        )
    assert simulation.run(1900).steps == 1900
    assert caplog.text.count("crashed") == 24


def test_the_loss_of_many_nodes_is_not_a_persistent_failure(simulation, caplog):
    def replace_spot_node():
        if spot_nodes:
            simulation.ray.remove_node(spot_nodes.pop())
        spot_nodes.append(simulation.ray.add_node(cores=1))

    spot_nodes = []
    simulation.events = dict.fromkeys(range(10, 160, 10), replace_spot_node)
    assert simulation.run(170).steps == 170
    assert caplog.text.count("died") >= 10


def test_invalid_env_output_ends_the_run_at_once_with_its_message(simulation):
    error = InvalidEnvOutputError("Catch: the reward is nan")
    simulation.events[10] = partial(fail_first_calls, simulation, "Actor.collect", 1, error)
    with pytest.raises(FailedError, match=r"^Catch: the reward is nan$"):
        simulation.run(1000)
    assert 10 < simulation.saved[-1].counters.steps == max(simulation.history) < 15


def test_a_stale_failure_report_is_ignored(simulation):
    def report_unknown_actor(*arguments):
        failures = [ActorFailure(99, "crashed", "killed when the pool shrank")]
        return simulation.train_slice(*arguments)._replace(actor_failures=failures)

    simulation.ray.methods["train"] = report_unknown_actor
    assert simulation.run(20).steps == 20 and len(simulation.ray.actors) == 3


@pytest.mark.parametrize("fault", ["is_alive", "is_hung"])
@pytest.mark.parametrize(("kind", "saved"), [("LearnerService", 0), ("PredictorService", 20)])
def test_a_lost_service_restarts_the_run_from_a_checkpoint(simulation, caplog, kind, saved, fault):
    """A healthy learner saves first. Otherwise the last checkpoint, of step 0, is used."""
    simulation.events[20] = lambda: setattr(
        simulation.ray.find_actors(kind)[0], fault, fault == "is_hung"
    )
    assert simulation.run(60, predictor="central", hang_seconds=5).steps == 60
    assert caplog.text.count("Restarting") == 1
    assert ("timed out" if fault == "is_hung" else "died") in caplog.text
    resumed_step = simulation.saved[-1].counters.steps
    assert resumed_step >= saved and bool(resumed_step) == bool(saved)


STARTUP_METHODS = ["initialize", "LearnerService.prepare", "PredictorService.prepare", "start"]
STARTUP_METHODS += ["get_recall_quotas", "consolidate"]


@pytest.mark.parametrize("failure", [HANG, MemoryError()], ids=["hang", "exception"])
@pytest.mark.parametrize("method", STARTUP_METHODS)
def test_a_failed_startup_step_is_retried(simulation, method, failure):
    calls = fail_first_calls(simulation, method, 1, failure)
    source = SimpleNamespace(counters=Counters(steps=5))
    assert simulation.run(5, source=source, predictor="central").steps == 5
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["LearnerService", "Actor"])
def test_a_process_that_hangs_before_it_is_placed_is_requested_again(simulation, kind):
    calls = []

    def get_node_id(actor):
        calls.append(actor)
        return HANG if len(calls) == 1 else actor.node_id

    simulation.ray.methods[f"{kind}.get_node_id"] = get_node_id
    assert simulation.run(5, actors=1).steps == 5 and len(calls) == 2


def test_a_learner_that_always_hangs_gets_growing_timeouts_and_then_fails(simulation):
    calls = fail_first_calls(simulation, "LearnerService.prepare", 99, HANG)
    with pytest.raises(
        FailedError, match="5 restarts reached no new checkpoint: the learner timed"
    ):
        simulation.run(5)
    intervals = [end - start for start, end in pairwise(calls)]
    assert intervals == pytest.approx([180, 360, 540, 720, 900], abs=1)


def test_a_recurring_exception_ends_the_run_with_its_traceback(simulation):
    calls = fail_first_calls(simulation, "train", 99, KeyError("x"))
    with pytest.raises(FailedError, match=r"(?s)the learner raised KeyError.*Traceback"):
        simulation.run(5)
    assert len(calls) == 3


def test_divergence_is_not_retried(simulation):
    calls = fail_first_calls(simulation, "train", 99, DivergedError("the loss is nan"))
    with pytest.raises(DivergedError, match="the loss is nan; the last good checkpoint"):
        simulation.run(5)
    assert len(calls) == 1


def test_scale_requests_change_the_actor_count_and_the_flow_limits(simulation, tmp_path):
    simulation.ray.add_node(cores=2)
    simulation.ray.add_node(cores=2)
    for step, count in ((10, "5"), (20, "1"), (30, "auto")):
        simulation.events[step] = partial((tmp_path / ".scale-request").write_text, count)
    simulation.run(40, actors=2)
    updates = [simulation.history[step][1] for step in (9, 19, 29, 39)]
    assert [update.actor_count for update in updates] == [2, 5, 1, 6]
    assert [update.queue_size for update in updates] == [1, 2, 1, 2]
    assert updates[1].max_lag > updates[2].max_lag
    assert (tmp_path / ".scale-answer").read_text().startswith("Scaling to 6 actors")


def test_unreserved_actors_give_way_to_reserved_ones_on_a_late_node(simulation, caplog):
    reservations = {}

    def record_reservations(name):
        placed = [actor for actor in simulation.ray.find_actors("Actor") if actor.node_id]
        reservations[name] = sorted(actor.options["num_cpus"] for actor in placed)

    simulation.events[30] = partial(record_reservations, "before")
    simulation.events[31] = partial(simulation.ray.add_node, cores=2)
    simulation.events[50] = partial(record_reservations, "after")
    simulation.run(50, actors=3)
    assert reservations == {"before": [0, 0, 1], "after": [1, 1, 1]}
    assert min(map(simulation.get_actor_count, range(10, 51))) == 3
    assert caplog.text.count("cannot give 3 actors a core each") == 1


@pytest.mark.parametrize(
    ("node", "changes", "device", "threads", "moves"),
    [
        ({"cores": 2, "gpus": 1}, {}, "cuda", 1, True),
        ({"cores": 2, "gpus": 1}, {"device": "cpu"}, "cpu", 1, False),
        ({"cores": 8}, {}, "cpu", 4, True),
        ({"cores": 8}, {"threads": 1}, "cpu", 1, False),
        ({"cores": 3}, {}, "cpu", 1, False),
        ({"cores": 1, "labels": {"ugp/role": "learner"}}, {}, "cpu", 1, True),
    ],
)
def test_the_learner_moves_to_a_better_late_node(simulation, node, changes, device, threads, moves):
    simulation.events[10] = partial(simulation.ray.add_node, **node)
    simulation.run(60, **changes)
    plan, update, node_id = simulation.history[60]
    assert (plan.device, plan.threads, node_id != simulation.first_node) == (device, threads, moves)
    assert update.actor_count == 2 + node["cores"] - threads + 1
    assert sum(actor.kind == "LearnerService" for actor in simulation.ray.actors) == 1 + moves
    assert not moves or simulation.saved[-1].counters.steps > 10, "moving loses no steps"


def test_a_late_gpu_that_another_job_holds_is_not_waited_for(simulation):
    def add_reserved_gpu():
        simulation.ray.add_node(cores=2, gpus=1)
        options = {"num_cpus": 0, "num_gpus": 1, "scheduling_strategy": None}
        other_job.append(simulation.ray.remote(object).options(**options).remote())
        simulation.ray.get(other_job[0].get_node_id.remote())

    other_job = []
    simulation.events = {10: add_reserved_gpu, 30: lambda: simulation.ray.kill(other_job[0])}
    simulation.run(60)
    assert [simulation.history[step][0].device for step in (29, 60)] == ["cpu", "cuda"]


def test_a_run_outlives_its_gpu_and_returns_to_the_next(simulation):
    gpu_node = simulation.ray.add_node(cores=2, gpus=1)
    simulation.events[10] = partial(simulation.ray.remove_node, gpu_node)
    simulation.events[30] = partial(simulation.ray.add_node, cores=2, gpus=1)
    simulation.run(60)
    assert [simulation.history[step][0].device for step in (29, 60)] == ["cpu", "cuda"]


def test_a_run_follows_its_share_of_a_study(simulation):
    def grow_share():
        simulation.ray.add_node(cores=8, gpus=1)
        shares.append(simulation.ray.get_capacity().create_share(5, run_count=2))

    shares = [simulation.ray.get_capacity().create_share(1, run_count=2)]
    simulation.events[10] = grow_share
    simulation.run(40, capacity=replace(shares[0], read_current=lambda: shares[-1]))
    assert (simulation.get_actor_count(9), simulation.get_actor_count(40)) == (1, 5)
    learners = [actor for actor in simulation.ray.actors if actor.kind == "LearnerService"]
    assert [learner.options["num_gpus"] for learner in learners] == [0, 0.5]


def test_a_share_starts_although_its_free_cores_are_on_several_nodes(simulation):
    simulation.ray.add_node(cores=8)
    options = {"num_cpus": 6, "scheduling_strategy": None}
    other_run = simulation.ray.remote(object).options(**options).remote()
    simulation.ray.get(other_run.get_node_id.remote())
    simulation.events[5] = partial(simulation.ray.kill, other_run)
    share = simulation.ray.get_capacity().create_share(4, run_count=2)
    assert simulation.run(5, capacity=share, threads=4).steps == 5


def test_device_cuda_is_refused_where_no_gpu_can_join(simulation):
    with pytest.raises(BadInputError, match="cannot get a GPU"):
        simulation.run(5, device="cuda")


def test_a_replay_buffer_is_checked_against_the_learners_node(simulation):
    with pytest.raises(BadInputError, match=r"needs 35.3 GB.* 34.4 GB of cpu memory"):
        simulation.run(5, replay_steps="1M", rollout_length=1)
