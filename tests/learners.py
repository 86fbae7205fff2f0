"""A collector and a learner in one process, for tests that need no cluster."""

import math

import numpy as np

from ugp.config.resolution import merge_request, probe_specs, resolve
from ugp.config.resource_plan import ResourcePlan
from ugp.data.reservoir import CompressedReservoir
from ugp.learning.learner import Learner
from ugp.learning.stream_trainer import StreamTrainer
from ugp.sampling.collector import RolloutCollector
from ugp.sampling.episodes import EvaluationSetup, collect_episodes
from ugp.sampling.policy import AgentPolicy, visit_observations
from ugp.sampling.predictor import restore_predictors
from ugp.sampling.stream_collector import StreamCollector

LAYOUT = {"actors": 1, "envs": 8, "threads": 1, "queue_size": 1, "max_lag": 1000}


def make_settings(**changes):
    base = {"tasks": ["Catch", "CatchMirrored"], "device": "cpu", "predictor": "local"}
    return resolve(merge_request(base | LAYOUT | {"replay_steps": 2000} | changes))


def make_plan(settings):
    """Return the `ResourcePlan` of `settings`, which must have no `auto`."""
    names = {"actors", "predictor", "device", "threads", "queue_size", "max_lag"}
    envs_per_task = math.ceil(settings.envs / (settings.actors * settings.concurrent_task_count))
    return ResourcePlan(envs_per_task=envs_per_task, **settings.model_dump(include=names))


def make_pair(resumed=None, **changes):
    """Return a collector and a learner, for a new run or for the checkpoint `resumed`."""
    return _build_pair(make_settings(**changes), resumed, None)


def make_continued_pair(source, **changes):
    """Return a collector and a consolidated learner for a phase that continues `source`."""
    settings = make_settings(**{"source": "earlier", "recall_steps": 800} | changes)
    collector, learner = _build_pair(settings, None, source)
    recalled = {
        task: CompressedReservoir.sample(
            visit_observations(source, task, steps=settings.recall_steps, seed=(1,)),
            quota,
            np.random.default_rng(0),
        )
        for task, quota in learner.get_recall_quotas().items()
    }
    learner.consolidate(recalled)
    return collector, learner


def make_stream(resumed=None, **changes):
    """Return a collector and a trainer of a stream, by default a sequential and hidden one."""
    settings = make_settings(**{"schedule": "sequential", "task_labels": "hidden"} | changes)
    plan, step = make_plan(settings), resumed.counters.steps if resumed else 0
    collector = StreamCollector(
        settings, plan, (settings.seed, step), known_specs=probe_specs(settings), step=step
    )
    return collector, StreamTrainer(settings, plan, collector.get_specs(), resumed)


def train_stream(collector, trainer):
    """Train to the end of the budget, and return the last report."""
    while not trainer.learner.finished:
        step = trainer.announce_rollout(0)
        if trainer.prepare_batch():
            trainer.update()
        else:
            rollout = collector.collect(trainer.get_weights(), step)
            trainer.store_rollout(trainer.prepare_rollout(rollout))
    return trainer.take_report(checkpoint=True)


def _build_pair(settings, resumed, source):
    plan, previous = make_plan(settings), resumed or source
    known_specs = probe_specs(settings) | (previous.specs if previous else {})
    collector = RolloutCollector(settings, plan, (settings.seed,), known_specs=known_specs)
    return collector, Learner(settings, plan, collector.get_specs(), resumed, source)


def train(collector, learner):
    """Train to the end of the budget, and return the last report."""
    learner.resume_clock()
    while not learner.finished:
        if learner.prepare_batch():
            learner.update()
        else:
            learner.add_rollout(collector.collect(learner.get_weights()))
    learner.pause_clock()
    return learner.take_report(checkpoint=True)


def run_agent(checkpoint, task, episodes, *, infer_task=False, **fields):
    """Return the results of the evaluation procedure, run in this process."""
    fields = {"protocol": checkpoint.settings.protocol_id, "seed": 2} | fields
    setup = EvaluationSetup.create(task, checkpoint.specs[task], **fields)
    return collect_episodes(setup, AgentPolicy(checkpoint, task, infer_task=infer_task), episodes)


def score(checkpoint, task):
    return np.mean([episode.score for episode in run_agent(checkpoint, task, 300)])


def compute_probabilities(checkpoint, task, observations):
    states = np.zeros((len(observations), 0), np.float32)
    policy, _ = restore_predictors(checkpoint)[task].compute_policy(observations, states)
    return policy.get_probabilities()[0].numpy()
