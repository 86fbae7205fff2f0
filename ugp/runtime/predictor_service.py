"""GA3C's central predictor: one network serves the requests of several actors in a batch."""

import asyncio

import numpy as np

from ugp.config.schema import Settings
from ugp.data.compression import CompressedArray
from ugp.data.messages import Weights
from ugp.runtime.process import prepare_process
from ugp_envs.spec import TaskSpec
from ugp_envs.user_code import CodeBundle

Response = tuple[bytes, int]


class PredictorService:
    """A `Predictor` as an asynchronous Ray actor."""

    def __init__(self, code: CodeBundle | None = None) -> None:
        prepare_process(code)
        from ugp.sampling.predictor import MAX_REQUESTS_PER_BATCH, build_predictor

        self._build_predictor, self._max_requests = build_predictor, MAX_REQUESTS_PER_BATCH
        self._requests: list[tuple[CompressedArray, bytes, asyncio.Future[Response]]] = []

    async def prepare(
        self, settings: Settings, specs: dict[str, TaskSpec], seed: tuple[int, ...], device: str
    ) -> None:
        self._state_size = settings.state_size
        self._predictor = self._build_predictor(settings, specs, seed=seed, device=device)

    async def load(self, weights: Weights) -> None:
        self._predictor.load(weights)

    async def predict(self, observations: CompressedArray, states: bytes) -> Response:
        response: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        self._requests.append((observations, states, response))
        # Lets the requests that arrived during the previous batch join this one.
        await asyncio.sleep(0)
        while not response.done():
            self._serve_batch()
        return response.result()

    def _serve_batch(self) -> None:
        batch = self._requests[: self._max_requests]
        observations = [request.decompress() for request, _, _ in batch]
        shape = *observations[0].shape[:2], self._state_size
        states = [np.frombuffer(raw, np.float32).reshape(shape) for _, raw, _ in batch]
        prediction = self._predictor.predict_batch(observations, np.concatenate(states, 1))
        del self._requests[: len(batch)]
        tables = np.split(prediction.table, len(batch), 1)
        for (_, _, response), table in zip(batch, tables, strict=True):
            # Ray serializes bytes faster than arrays.
            response.set_result((table.tobytes(), prediction.version))
