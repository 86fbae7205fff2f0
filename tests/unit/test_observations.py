"""Converting observations to frames, and the probe that validates an env."""

import cv2
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.sample_envs import get_task_name
from ugp_envs.errors import InvalidEnvOutputError
from ugp_envs.layout import is_picture
from ugp_envs.observations import detect_reader, hash_words, read_mask
from ugp_envs.registry import describe_input, inspect_task
from ugp_envs.spec import TaskSpec

PICTURE = spaces.Box(0, 255, (120, 160, 3), np.uint8)


def build_reader(space, mode="native"):
    return detect_reader(space, TaskSpec(1), mode)


def read_frame(space, observation, mode="native"):
    reader = build_reader(space, mode)
    frame = reader.spec.allocate_observations()[-1]
    reader(observation, frame)
    return frame


@st.composite
def draw_box(draw):
    dtype = np.dtype(
        draw(st.sampled_from(["?", "u1", "i1", "u2", "i2", "i4", "i8", "f2", "f4", "f8"]))
    )
    sides = st.sampled_from([1, 2, 3, 4, 7, 19, 31, 32, 64, 84])
    shape = tuple(draw(st.lists(sides, min_size=1, max_size=4)))
    assume(np.prod(shape) <= 2**16)
    bounds = {"b": [(0, 1)], "u": [(0, 1), (0, 10), (0, 255)], "i": [(0, 1), (-1, 1), (-99, 127)]}
    choices = bounds.get(dtype.kind, [(0, 1), (-1, 1), (0, 255), (-5, 5), (-np.inf, np.inf)])
    choices = choices + [(0, 2**31 - 1)] * (dtype.kind == "i" and dtype.itemsize > 2)
    return spaces.Box(*draw(st.sampled_from(choices)), shape, dtype.type)


@settings(max_examples=300)
@given(space=draw_box(), data=st.data())
def test_observations_that_differ_give_different_inputs_unless_they_are_pictures(space, data):
    if is_picture(space, stacks=True):
        assert sorted(space.shape)[-2] >= 32
        assert space.dtype.kind == "f" or space.high.max() == 255
        return
    limits = {"min_value": space.low.min().item(), "max_value": space.high.max().item()}
    value_type = np.dtype(np.float32) if space.dtype == np.float64 else space.dtype
    values = arrays.from_dtype(value_type, allow_nan=False, allow_infinity=False, **limits)
    pair = data.draw(st.lists(values, min_size=2, max_size=2, unique=True))
    first = np.full(space.shape, pair[0], space.dtype)
    second = first.copy()
    second.flat[data.draw(st.integers(0, first.size - 1))] = pair[1]
    if space.dtype.kind == "i" and max(pair) > 2**24:
        with pytest.raises(InvalidEnvOutputError, match="float32 holds integers only up to"):
            read_frame(space, first), read_frame(space, second)
    else:
        assert (read_frame(space, first) != read_frame(space, second)).sum() == 1


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (PICTURE, True),
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), True),
        (spaces.Box(0, 1, (84, 84)), True),
        (spaces.Box(-1, 1, (3, 32, 32)), True),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), False),
        (spaces.Box(0, 1, (10, 10, 4), bool), False),
        (spaces.Box(0, 1, (19, 19, 17)), False),
        (spaces.Box(0, 1, (40, 40, 3), np.uint8), False),
        (spaces.Box(0, 10, (64, 64), np.uint8), False),
        (spaces.Box(0, 1, (40, 50)), False),
        (spaces.Box(-5, 5, (100, 100)), False),
    ],
)
def test_only_a_picture_takes_the_image_path(space, expected):
    assert is_picture(space) == expected


def test_sample_values_reveal_a_grid_with_the_space_of_a_picture():
    assert inspect_task(get_task_name("LargeTileGridEnv")).spec.planes == (
        (0, (40, 40, 3), "ids", False),
    )
    planes = spaces.Box(0, 1, (32, 32, 3))
    assert not is_picture(planes, [np.eye(3)[np.zeros((32, 32), int)]])
    assert is_picture(planes, [np.full((32, 32, 3), 0.3)])
    assert is_picture(PICTURE, [np.zeros(PICTURE.shape)]), "a black first frame"


@given(
    size=st.tuples(st.integers(64, 300), st.integers(64, 300)),
    is_channels_first=st.booleans(),
    bounds=st.sampled_from([(0, 255, np.uint8), (0, 1, np.float32), (-1, 1, np.float64)]),
    seed=st.integers(0, 1000),
)
def test_a_picture_gives_the_same_frame_in_any_layout(size, is_channels_first, bounds, seed):
    colour = np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)
    grey = np.rint(colour @ [0.299, 0.587, 0.114]).astype(np.uint8)
    expected = cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA).astype(int)
    low, high, dtype = bounds
    for image in (colour, grey[..., None], grey):
        if is_channels_first and image.ndim == 3:
            image = image.transpose(2, 0, 1)
        image = (image * ((high - low) / 255) + low).astype(dtype)
        frame = read_frame(space := spaces.Box(low, high, image.shape, dtype), image, "detect")
        assert np.abs(frame - expected).max() <= 1
        source, (planes,) = (
            grey if image.size == grey.size else colour,
            build_reader(space).spec.planes,
        )
        resized = cv2.resize(
            source, (min(size[1], 84), min(size[0], 84)), interpolation=cv2.INTER_AREA
        )
        assert (read_frame(space, image).reshape(planes.shape).squeeze() == resized).all()


def test_an_agent_stored_with_binary_planes_as_an_image_keeps_a_grey_for_each():
    planes = np.zeros((6, 6, 4), bool)
    planes[0, range(4), range(4)] = True
    frame = read_frame(spaces.Box(0, 1, planes.shape, bool), planes, "image")
    assert frame[0, ::14].tolist() == [64, 128, 191, 255, 0, 0]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=1),
        spaces.Box(-np.inf, np.inf, (2, 2)),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]]),
        spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 9, (1,))]),
        spaces.Dict(b=spaces.MultiBinary(2), a=spaces.Tuple([spaces.Discrete(4)])),
    ],
    ids=str,
)
def test_a_vector_equals_gymnasiums_flattening(space):
    space.seed(0)
    for observation in (space.sample() for _ in range(10)):
        assert (
            read_frame(space, observation).tolist() == spaces.flatten(space, observation).tolist()
        )


@pytest.mark.parametrize(
    ("space", "description"),
    [
        (PICTURE, "a 84×84×3 picture, with the last 4 pictures"),
        (spaces.Box(0, 255, (3, 40, 48), np.uint8), "a 40×48×3 picture, with the last 4 pictures"),
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), "a 84×84×4 picture"),
        (spaces.Box(0, 255, (4, 96, 96, 3), np.uint8), "a 84×84×12 picture"),
        (spaces.Box(0, 1, (10, 10, 4), bool), "a 10×10×4 grid of binary values"),
        (spaces.Box(-np.inf, np.inf, (17, 19, 19)), "a 19×19×17 grid of real values"),
        (spaces.Box(-np.inf, np.inf, (8, 17)), "a vector of 136 values"),
        (spaces.Box(0, 1, (3, 3, 2), np.int8), "a vector of 18 values"),
        (
            spaces.Dict(grid=spaces.Box(0, 9, (5, 6), int), mission=spaces.Text(9)),
            "a 5×6×1 grid of ids and a vector of 128 values",
        ),
    ],
)
def test_each_part_of_an_observation_gets_the_encoding_that_suits_it(space, description):
    spec, _ = build_reader(space).spec, space.seed(0)
    assert spec.describe_observations() == description
    assert read_frame(space, space.sample()).shape == (spec.vector_size,)


def test_missions_that_differ_in_a_word_or_its_position_have_different_vectors():
    colours, things = ["red", "green", "blue", "purple", "yellow", "grey"], ["key", "ball", "box"]
    objects = [f"{colour} {thing}" for colour in colours for thing in things]
    missions = [f"put the {one} near the {other}" for one in objects for other in objects]
    assert len({hash_words(mission).tobytes() for mission in missions}) == len(missions)


def test_a_mask_is_read_for_each_component():
    spec = TaskSpec(5, 0, "MultiDiscrete", (2, 3))
    assert read_mask((np.int8([0, 1]), np.int8([0, 0, 0])), spec).tolist() == [0, 1, 1, 1, 1]
    for mask in ([1, 0], [0, 0, 0, 0, -np.inf]):
        with pytest.raises(InvalidEnvOutputError, match="should be 5 values of 0 or 1"):
            read_mask(mask, spec)


def test_a_vector_is_not_cast_or_clipped_to_its_space():
    assert read_frame(spaces.Box(0, 1, (1, 2), np.uint8), [[0.5, -3]]).tolist() == [0.5, -3]


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Discrete(3), -1, r"is -1, which is outside its space Discrete\(3\)"),
        (spaces.Box(0, 1, (3,)), 0.5, r"has shape \(\)"),
        (spaces.Box(0, 1, (3, 2)), np.zeros((2, 3)), r"has shape \(2, 3\)"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, r"observation\['a'\] is missing"),
        (spaces.Box(0, 1, (1,)), None, "not numeric"),
        (spaces.Box(0, 1, (64, 64, 3)), np.full((64, 64, 3), 200.0), "the value 200.0"),
        (spaces.Box(0, 1, (64, 64, 3)), np.full((64, 64, 3), np.nan), "the value nan"),
        (PICTURE, np.full(PICTURE.shape, 300), "the value 300"),
    ],
)
def test_an_observation_that_would_be_misread_raises(space, observation, message):
    with pytest.raises(InvalidEnvOutputError, match=message):
        read_frame(space, observation)


def test_a_small_range_at_a_large_offset_is_refused():
    reader = build_reader(spaces.Box(-np.inf, np.inf, (1,), np.float64))
    reader.check_precision([[1e9], [2e9]])
    with pytest.raises(InvalidEnvOutputError, match="varies by 5 around 1e"):
        reader.check_precision([[1e9], [1e9 + 5]])


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(words=spaces.Sequence(spaces.Discrete(2))), "Dict with Sequence"),
        (spaces.Box(-np.inf, np.inf, (300, 300)), "90,000 values"),
    ],
)
def test_an_unsupported_space_is_refused_by_name(space, message):
    with pytest.raises(ValueError, match=message):
        build_reader(space)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("UnscaledPictureEnv", "5, which is outside its space Box(0, 255, (48, 48, 3), uint8)"),
        ("EarlyNanObservationEnv", "the observation is nan"),
        ("TwoRewardsEnv", "the reward is array([0., 0.]), not one number"),
        ("NormalizeObservationBit-v0", "the wrapper NormalizeObservation keeps state"),
        ("NormalizeRewardBit-v0", "the wrapper NormalizeReward keeps state"),
        ("RunningMaximumBit-v0", "the wrapper RunningMaximum keeps state"),
    ],
)
def test_training_refuses_an_env_that_the_probe_finds_faulty(refusal, name, message):
    output = refusal(f"train --tasks {get_task_name(name)}")
    assert output.startswith(f"ugp: {get_task_name(name)}: ") and message in output


@pytest.mark.parametrize(
    "name", ["AddNoiseBit-v0", "UnseededNoiseBit-v0", "FrameStackBit-v0", "GlobalGeneratorEnv"]
)
def test_noise_and_state_within_an_episode_are_accepted(name):
    assert inspect_task(get_task_name(name)).stateful_wrapper is None


def test_the_probe_leaves_the_global_generators_as_they_were():
    gymnasium.register("Unprobed-v0", get_task_name("GlobalGeneratorEnv"))
    np.random.seed(3)
    assert inspect_task("Unprobed-v0").uses_global_generators
    assert np.random.random() == np.random.RandomState(3).random()


def test_the_input_is_described():
    task = get_task_name("TileGridEnv")
    assert describe_input(task, "sticky").endswith("[5, 5, 3] as a 5×5×3 grid of ids; 2 actions")
    assert "the last 4 frames, grey and 84×84" in describe_input(task, "sticky", TaskSpec(2))
