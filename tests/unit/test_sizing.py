"""Resolving `auto` on clusters of different sizes, and the limits of this machine."""

import os

import pytest

from tests.learners import make_settings
from ugp.errors import BadInputError
from ugp.runtime import sizing
from ugp.runtime.capacity import Capacity
from ugp.runtime.idle_slots import count_slots
from ugp.runtime.limits import get_cpu_limit, get_memory_limit
from ugp_envs.spec import TaskSpec


@pytest.mark.parametrize(
    ("requested", "cores", "fields", "expected"),
    [
        ("auto", 2, {"is_private": True}, (1, 1, 2)),
        ("auto", 16, {"is_autoscaled": True}, (15, 1, 16)),  # more would grow without bound
        (8, 16, {}, (8, 0, 8)),
        (1000, 4, {}, (1000, 9, 12)),
        (1000, 4, {"is_autoscaled": True}, (1000, 1, 4)),
        (1000, 4, {"is_private": True}, (3, 9, 12)),
        (2, 1, {"is_share": True, "memory": 1e10}, (0, 2, 2)),
    ],
)
def test_actors_reserve_cores_and_memory_bounds_the_rest(requested, cores, fields, expected):
    sizes = {"cores": cores, "learner_node_cores": cores, "memory": cores * 2**30 + 2**28}
    settings, capacity = make_settings(), Capacity(gpus=0, **sizes | fields)
    plan = sizing.plan_resources(settings, capacity, gpu=False)
    assert sizing.get_actor_targets(requested, settings, plan, capacity) == expected


@pytest.mark.parametrize(
    ("cores", "gpu", "requested", "env_count"),
    [
        (2, False, {"steps": "2M"}, 32),
        (2, False, {"steps": "20k"}, 32),
        (16, True, {"steps": "2M"}, 512),
        (16, True, {"steps": "50M"}, 512),
        (16, True, {"minutes": 1}, 512),
        (16, True, {"steps": "300k"}, 96),
        (16, False, {"steps": "200k"}, 54),
        (64, True, {"steps": "20k"}, 128),
        (16, True, {"steps": "20k", "envs": 1024}, 1024),
    ],
)
def test_a_short_budget_caps_the_env_count(cores, gpu, requested, env_count):
    settings = make_settings(**dict.fromkeys(["actors", "envs", "threads"], "auto") | requested)
    capacity = Capacity(cores=cores, learner_node_cores=cores, gpus=gpu)
    assert sizing.plan_resources(settings, capacity, gpu=gpu).count_envs(settings) == env_count


@pytest.mark.parametrize(
    ("changes", "specs", "host_gb", "gpu_gb", "refused_device"),
    [
        ({}, {}, 16, None, "cpu"),
        ({}, {}, 64, None, None),
        ({}, {}, 64, 24, "cuda"),
        ({}, {}, 16, 80, None),
        ({"device": "cpu"}, {}, 16, 80, "cpu"),
        ({"rollout_length": 20}, {}, 16, None, None),
        ({"reuse": 1}, {}, 16, None, None),
        ({"tasks": "Catch"}, {"Catch": TaskSpec(2, vector_size=8)}, 1, None, None),
    ],
)
def test_a_replay_buffer_must_fit_the_learners_device(
    monkeypatch, changes, specs, host_gb, gpu_gb, refused_device
):
    device = ("cuda", gpu_gb * 10**9) if gpu_gb else ("cpu", host_gb * 10**9)
    monkeypatch.setattr(sizing, "get_memory_limit", lambda: host_gb * 10**9)
    monkeypatch.setattr(sizing, "detect_device", lambda use_gpu: device)
    large = {"replay_steps": "1M", "rollout_length": 1, "device": "auto"}
    settings = make_settings(**large | changes)
    if refused_device:
        with pytest.raises(BadInputError, match=f"needs 35.3 GB.* of {refused_device} memory"):
            sizing.check_replay_memory(settings, specs)
        monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")  # the learner runs on another machine
    sizing.check_replay_memory(settings, specs)


def test_an_oversized_replay_buffer_is_refused_before_ray_starts(refusal, monkeypatch):
    monkeypatch.setattr(sizing, "get_memory_limit", lambda: 16 * 10**9)
    message = refusal("train --tasks Catch --replay-steps 1M --rollout-length 1 --device cpu")
    assert "replay_steps=1000000 at rollout_length=1 needs 35.3 GB" in message


V1_MEMBERSHIP = "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n1:pids:/\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n", "memory.max": "1000\n"}, 2, 1000),
        ("0::/\n", {"cpu.max": "50000 100000\n", "memory.max": "max\n"}, 1, None),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 8, None),
        (
            "0::/job/step\n",
            {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}
            | {"job/memory.max": "2000", "job/step/memory.max": "3000"},
            3,
            2000,
        ),
        (
            V1_MEMBERSHIP,
            {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}
            | {"cpu/job/cpu.cfs_quota_us": "400000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}
            | {"memory/job/step/memory.limit_in_bytes": "5000\n"},
            4,
            5000,
        ),
        (V1_MEMBERSHIP, {"memory/memory.limit_in_bytes": f"{2**63}\n"}, 8, None),
    ],
)
def test_limits_follow_affinity_and_cgroups(
    tmp_path, monkeypatch, membership, files, cores, memory
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert get_cpu_limit(tmp_path) == cores
    assert get_memory_limit(tmp_path) == (memory or physical_memory)


def test_idle_slots_exclude_reserved_resources_but_one_always_remains():
    def count(totals, free, threads=1, use_gpu=True):
        return count_slots(totals, free, threads, use_gpu=use_gpu)

    head, small = {"memory": 9e9}, {"CPU": 4, "memory": 9e9}
    nodes = {"head": head, "small": small, "large": {"CPU": 32, "GPU": 2, "memory": 20 * 2**30}}
    assert count(nodes, nodes, use_gpu=False) == {("small", "cpu"): 4, ("large", "cpu"): 20}
    assert count(nodes, nodes, 8, use_gpu=False) == {("large", "cpu"): 4}
    assert count(nodes, nodes) == {("large", "cuda:0"): 4, ("large", "cuda:1"): 4}
    assert count(nodes, nodes | {"large": nodes["large"] | {"GPU": 1}}) == {("large", "cuda:1"): 4}
    assert count(nodes, {}) == {("large", "cuda:0"): 1}
    assert count({"head": head, "small": small}, {}) == {("small", "cpu"): 1}
    assert count({"head": head}, {"head": head}) == {}
