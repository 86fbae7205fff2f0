"""An in-process substitute for Ray's actor API, with a clock that only waiting advances."""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import ray

from ugp.runtime import ray_compat
from ugp.runtime.capacity import Capacity

HANG = object()  # as the result of a fake method: the call never returns


def raise_remotely(error):
    """Raise what `ray.get` raises for an exception in an actor's method."""
    raise ray.exceptions.RayTaskError("method", f"Traceback:\n{error!r}", error)


@dataclass(eq=False)
class FakeCall:
    """An object ref. The method runs on the first `wait` after its actor has been placed."""

    actor: "FakeActor"
    method: str
    arguments: tuple
    keywords: dict
    result: object = HANG


@dataclass(eq=False)
class FakeActor:
    """An actor handle. A method with no entry in `FakeRay.methods` returns None."""

    cluster: "FakeRay"
    kind: str
    options: dict
    node_id: str | None = None
    is_alive: bool = True
    is_hung: bool = False
    calls: list = field(default_factory=list)

    def __getattr__(self, method):
        def submit_call(*arguments, **keywords):
            self.calls.append(FakeCall(self, method, arguments, keywords))
            return self.calls[-1]

        return SimpleNamespace(remote=submit_call)


class FakeRay:
    """Places actors on nodes by their CPU and GPU reservations, as Ray does."""

    def __init__(self, monkeypatch):
        self.time, self.nodes, self.actors = 0.0, {}, []
        self.methods = {"get_node_id": lambda actor: actor.node_id}
        for name in ("remote", "wait", "get", "kill", "available_resources"):
            monkeypatch.setattr(ray, name, getattr(self, name))
        monkeypatch.setattr(ray, "put", lambda value: value)
        context = SimpleNamespace(get_node_id=lambda: next(iter(self.nodes)))
        monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
        monkeypatch.setattr(ray_compat, "get_free_resources_by_node", self.get_free_resources)

    def get_time(self):
        return self.time

    def add_node(self, cores, gpus=0, labels=None):
        node_id = f"{len(self.nodes) + 1:056x}"
        resources = {"CPU": cores, "memory": cores * 2**32} | ({"GPU": gpus} if gpus else {})
        node = {"NodeID": node_id, "Alive": True, "Resources": resources, "Labels": labels or {}}
        self.nodes[node_id] = node
        return node_id

    def remove_node(self, node_id):
        self.nodes[node_id]["Alive"] = False
        for actor in self.actors:
            actor.is_alive &= actor.node_id != node_id

    def get_capacity(self):
        empty = Capacity(cores=1, learner_node_cores=1, gpus=0)
        current = replace(empty, read_current=lambda: empty.with_nodes(list(self.nodes.values())))
        return current.get_current()

    def find_actors(self, kind):
        return [actor for actor in self.actors if actor.is_alive and actor.kind == kind]

    def get_free_resources(self):
        free = {key: dict(node["Resources"]) for key, node in self.nodes.items() if node["Alive"]}
        for actor in self.actors:
            if actor.is_alive and actor.node_id:
                resources = free[actor.node_id]
                resources["CPU"] -= actor.options["num_cpus"]
                resources["GPU"] = resources.get("GPU", 0) - actor.options.get("num_gpus", 0)
        return free

    def available_resources(self):
        return {"GPU": sum(free.get("GPU", 0) for free in self.get_free_resources().values())}

    def remote(self, actor_class):
        def set_options(**options):
            def create_actor(*arguments):
                self.actors.append(FakeActor(self, actor_class.__name__, options))
                return self.actors[-1]

            return SimpleNamespace(remote=create_actor)

        return SimpleNamespace(options=set_options)

    def kill(self, actor):
        actor.is_alive = False

    def wait(self, calls, num_returns=1, timeout=0):
        ready = [call for call in calls if self._run_call(call)][:num_returns]
        if len(ready) < num_returns:
            self.time += timeout
        return ready, [call for call in calls if call not in ready]

    def get(self, call):
        assert self._run_call(call), "ray.get would block"
        if isinstance(call.result, Exception):
            raise call.result
        return call.result

    def _run_call(self, call):
        actor = call.actor
        if call.result is HANG and not actor.is_alive:
            call.result = ray.exceptions.ActorDiedError()
        if call.result is HANG and not actor.is_hung and self._place_actor(actor):
            method = self.methods.get(f"{actor.kind}.{call.method}", self.methods.get(call.method))
            try:
                call.result = method and method(actor, *call.arguments, **call.keywords)
            except ray.exceptions.RayError as error:
                call.result = error
            actor.is_hung |= call.result is HANG
        return call.result is not HANG

    def _place_actor(self, actor):
        if actor.node_id is None:
            cpus, gpus = actor.options["num_cpus"], actor.options.get("num_gpus", 0)
            preferred = getattr(actor.options["scheduling_strategy"], "node_id", None)
            feasible = [
                node_id
                for node_id, free in self.get_free_resources().items()
                if free["CPU"] >= cpus and free.get("GPU", 0) >= gpus
            ]
            actor.node_id = preferred if preferred in feasible else next(iter(feasible), None)
        return actor.node_id is not None
