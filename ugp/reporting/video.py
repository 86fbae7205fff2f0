"""Recording episodes of a stored agent as an MP4 file."""

import logging
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from ugp.config.schema import EpisodeOptions
from ugp.config.task_selection import select_tasks
from ugp.errors import BadInputError, FailedError, convert_value_errors
from ugp.reporting.scores import Score, summarize_episodes
from ugp.sampling.episodes import MIN_STALL_STEPS, EvaluationSetup, Policy, collect_episodes
from ugp.storage.atomic_io import create_parent_directory, replace_atomically
from ugp.storage.checkpoint import Checkpoint
from ugp_envs.env_batch import EnvBatch
from ugp_envs.handler import VIDEO_FRAME_RATE, FrameCallback, Pixels
from ugp_envs.seeding import preserve_global_generators
from ugp_envs.spec import TaskSpec

logger = logging.getLogger(__name__)

_WIDTH, _HEIGHT = 480, 420  # Atari's pixels are wider than they are tall
_VIDEO_FRAMES_PER_OBSERVATION = 8
_COMMENT = "Written by ugp watch"


def record_video(checkpoint: Checkpoint, options: EpisodeOptions, out: Path) -> dict[str, Score]:
    """Record episode 0 of each task until it ends or stalls, and return the scores."""
    tasks, protocol = select_tasks(options, checkpoint.settings, checkpoint.specs)
    _check_output_path(out)
    create_parent_directory(out)
    from ugp.sampling.policy import AgentPolicy

    if options.evaluation_actions:
        checkpoint = checkpoint.for_inference(evaluation_actions=options.evaluation_actions)
    stall_steps, scores = checkpoint.settings.stall_steps, {}
    with (
        preserve_global_generators(),
        convert_value_errors(),
        replace_atomically(out) as temporary,
        av.open(temporary, "w", format="mp4") as video,
    ):
        video.metadata["comment"] = _COMMENT
        stream = video.add_stream("libx264", VIDEO_FRAME_RATE, {"preset": "ultrafast"})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = _WIDTH, _HEIGHT, "yuv420p"

        def write_frame(frame: Pixels) -> None:
            scaled = cv2.resize(frame, (_WIDTH, _HEIGHT), interpolation=cv2.INTER_NEAREST)
            planes = cv2.cvtColor(scaled, cv2.COLOR_RGB2YUV_I420).astype("uint8", copy=False)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))

        for task in tasks:
            logger.info(f"Recording {task}.")
            setup = EvaluationSetup.create(
                task,
                checkpoint.specs[task],
                protocol=protocol,
                seed=options.seed,
                stall_steps=MIN_STALL_STEPS if stall_steps == "adaptive" else stall_steps,
            )
            agent = AgentPolicy(checkpoint, task, infer_task=options.infer_task)
            (result,) = collect_episodes(
                setup, _RecordingPolicy(agent, write_frame), 1, write_frame
            )
            if result.error:
                raise FailedError(f"{task}: {result.error}")
            scores[task] = summarize_episodes([result])
        video.mux(stream.encode())
    return scores


class _RecordingPolicy:
    """Records the observations of `policy`, for an env that renders no frames itself."""

    def __init__(self, policy: Policy, on_frame: FrameCallback) -> None:
        self._policy, self._on_frame = policy, on_frame
        self.get_inferred_steps = policy.get_inferred_steps

    def select_actions(self, envs: EnvBatch, noise: np.ndarray) -> list[Any]:
        if not envs.handler.is_rendering:
            picture = _extract_picture(envs.observations[0, -1], envs.spec)
            for _ in range(_VIDEO_FRAMES_PER_OBSERVATION):
                self._on_frame(picture)
        return self._policy.select_actions(envs, noise)


def _extract_picture(frame: np.ndarray, spec: TaskSpec) -> np.ndarray:
    """Return the image in `frame` as RGB. A stack is shown by its latest channel, in grey."""
    if spec.vector_size:
        if not (pictures := [planes for planes in spec.planes if planes.encoding == "picture"]):
            raise ValueError("a task with vector observations must render rgb_array frames")
        frame = frame[pictures[0].columns].reshape(pictures[0].shape).astype(np.uint8)
    image = np.atleast_3d(frame)
    return image if image.shape[2] == 3 else image[..., -1:].repeat(3, 2)


def _check_output_path(out: Path) -> None:
    if out.suffix.lower() != ".mp4" or out.is_dir():
        raise BadInputError(f"--out should name an .mp4 file, not {out}")
    if out.exists() and out.stat().st_size and _read_comment(out) != _COMMENT:
        raise BadInputError(f"{out} exists and was not written by ugp; choose another --out")


def _read_comment(path: Path) -> str | None:
    try:
        with av.open(path, format="mp4") as video:
            return video.metadata.get("comment")
    except av.FFmpegError:
        return None
