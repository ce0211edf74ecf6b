"""Cameras and grids, from the wire to replay."""

import contextlib
import io
import shutil
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from PIL import Image
from shared_files import shared_file
from support import TINY_FLAGS, is_running, player_notes
from unity.test_wire import exchanges

import unity_rl
from unity_rl import InputError, RunError
from unity_rl.adapters import Pool
from unity_rl.buffers.capacity import default_capacity
from unity_rl.buffers.replay import ReplayBuffer
from unity_rl.models.encoders import Encoder
from unity_rl.pools import graphics
from unity_rl.pools.base import SharedState
from unity_rl.pools.gym_spaces import ObservationReader
from unity_rl.pools.unity import check_image_order
from unity_rl.settings.algorithms import SACSettings
from unity_rl.types import Sensor, Spec
from unity_rl.unity import images
from unity_rl.unity.codec import Codec, Envelope
from unity_rl.unity.images import BadImageError, decode_pngs


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(np.uint8(pixels)).save(file, "PNG", compress_level=0)
    return file.getvalue()


def decoded(package="4.0.0", order="auto", **observation):
    output = Envelope().unity_output
    output.rl_initialization_output.package_version = package
    output.rl_initialization_output.brain_parameters.add(brain_name="A")
    if "compressed_data" in observation:
        observation["compression_type"] = 1
    entry = AgentInfoProto(observations=[observation])
    output.rl_output.agentInfos["A"].value.append(entry.SerializeToString())
    return Codec(0, image_order=order).decode(output)["A"].observations[0][0]


def test_the_recorded_image_decodes_to_its_known_pattern():
    channel, row, column = np.indices((3, 20, 24))
    reader, compared = Codec(0), 0
    for request, _, _ in exchanges("image"):
        for steps in reader.decode(request.unity_output).values():
            assert (steps.observations[0] == (1024 * channel + 32 * row + column) / 4096).all()
            compared += 1
    assert compared == 5


@pytest.mark.parametrize("name", ["testdcvis", "testhybridvis"])
def test_unitys_own_pngs_decode_in_both_layouts(name):
    data, position = shared_file(f"unity/demos/{name}.demo").read_bytes(), 33
    for _ in range(2):  # the brain parameters, then the first record
        size = shift = 0
        while True:
            byte, position = data[position], position + 1
            size, shift = size | (byte & 127) << shift, shift + 7
            if byte < 128:
                break
        record, position = data[position : position + size], position + size
    sent = AgentInfoActionPairProto.FromString(record).agent_info.observations[0]
    image = decoded(shape=sent.shape, compressed_data=sent.compressed_data)
    expected = np.asarray(Image.open(io.BytesIO(sent.compressed_data)).convert("RGB"))
    assert image.shape == (3, 84, 84)
    assert (image.transpose(1, 2, 0) == expected).all()


@pytest.mark.parametrize("shape", [[64, 84, 3], [3, 64, 84]])
@pytest.mark.parametrize("package", ["2.0.1", "3.0.0-exp.1", ""])
def test_a_png_gives_the_same_array_in_either_axis_order(shape, package):
    pixels = np.zeros((64, 84, 3))
    pixels[0, 83, 0] = 255
    image = decoded(package, shape=shape, compressed_data=png(pixels))
    assert (image.shape, image.dtype) == ((3, 64, 84), np.uint8)
    assert np.argwhere(image).tolist() == [[0, 0, 83]]


@pytest.mark.parametrize(
    ("channels", "mapping", "expected"),
    [
        (2, [0, 0, 0, 1, 1, 1], [20, 50]),
        (4, [0, 1, -1, 2, 3, -1], [10, 20, 40, 50]),
        (5, [], [10, 20, 30, 40, 50]),
        (1, [], [20]),
    ],
)
def test_joined_pngs_and_channel_mappings(channels, mapping, expected):
    first, second = np.full((6, 7, 3), [10, 20, 30]), np.full((6, 7, 3), [40, 50, 60])
    first[5].flat[:4] = list(b"IEND")  # pixels that spell the end marker
    data = png(first) + png(second)
    image = decoded(
        shape=[channels, 6, 7], compressed_data=data, compressed_channel_mapping=mapping
    )
    assert image[:, 0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("package", "properties", "shape", "order"),
    [
        ("2.3.0", [], [4, 5, 2], "hwc"),
        ("4.0.0", [2, 2, 1], [4, 5, 2], "hwc"),
        ("3.0.0", [], [2, 4, 5], "hwc"),
        ("2.3.0", [1, 2, 2], [2, 4, 5], "hwc"),
        ("3.0.0-exp.1", [1, 2, 2], [2, 4, 5], "hwc"),
        ("4.0.0", [1, 2, 2], [2, 4, 5], "hwc"),
        ("", [1, 2, 2], [2, 4, 5], "hwc"),
        ("4.0.1", [1, 2, 2], [2, 4, 5], "chw"),
        ("4.1.0-pre.1", [1, 2, 2], [2, 4, 5], "chw"),
        ("10.0.0", [], [2, 4, 5], "chw"),
    ],
)
def test_floats_in_every_layout(package, properties, shape, order):
    truth = np.arange(40.0).reshape(2, 4, 5)
    data = {"data": (truth if order == "chw" else truth.transpose(1, 2, 0)).ravel().tolist()}
    sent = {"shape": shape, "dimension_properties": properties, "float_data": data}
    for setting in ("auto", "hwc", "chw"):
        image = decoded(package, setting, **sent)
        assert (image.tolist() == truth.tolist()) == (setting in ("auto", order))


def test_a_stored_order_that_is_wrong_for_the_build_is_kept_and_told_once(
    train_fake, run, observed, caplog
):
    settings = {"float_image_order": "hwc", "evaluation.interval": 40, "evaluation.episodes": 1}
    train_fake("--grid chw --package-version 4.0.1", settings, max_steps=40, num_envs=2)
    assert observed[-1].observations[1][0, 0, 0].tolist() == [0, 2, 4, 6, 8]
    assert caplog.text.count("'Grid' are SCRAMBLED") == 1
    assert '{"float_image_order": "auto"}' in caplog.text
    unity_rl.evaluate(run, episodes=1)
    assert caplog.text.count("'Grid' are SCRAMBLED") == 2
    train_fake("--grid chw --package-version 4.0.1", max_steps=4, run_id="y", initialize_from=run)
    assert "was trained with float_image_order hwc" in caplog.text


@pytest.mark.parametrize(
    ("version", "setting", "channels", "levels"),
    [
        ("4.0.1", "auto", 2, []),
        ("4.0.1", "chw", 2, []),
        ("4.0.1", "hwc", 1, []),
        ("", "chw", 2, []),
        ("4.0.0", "chw", 2, ["INFO"]),
        ("3.0.0", "chw", 2, ["WARNING"]),
    ],
)
def test_only_a_contradiction_is_remarked_on(version, setting, channels, levels, caplog):
    caplog.set_level("INFO", "unity_rl")
    spec = Spec((Sensor("Grid", (channels, 4, 5)),), 1, package_version=version)
    check_image_order(setting, spec, SharedState())
    assert [record.levelname for record in caplog.records] == levels


def test_an_adapter_follows_the_announced_version(build):
    options = ["--grid", "chw", "--package-version", "4.0.1", "-nographics"]
    with Pool(build, env_args=options) as pool:
        assert pool.recv()["Fake"].observations[1][0].ravel().tolist() == list(range(40))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (png(np.zeros((9, 9, 3))), "9 wide and 9 high"),
        (b"not a picture", "not a readable PNG"),
        (png(np.zeros((6, 7, 3)))[:80], "do not fill"),
    ],
    ids=["size", "format", "cut short"],
)
def test_a_bad_png_names_its_sensor(data, problem):
    with pytest.raises(RunError, match=f"sensor 'Eye'.*{problem}"):
        decoded(name="Eye", shape=[3, 6, 7], compressed_data=data)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_a_png_of_any_colour_type_decodes_as_pillow_does(mode):
    pixels = np.random.default_rng(0).integers(256, size=(17, 21, 4), dtype=np.uint8)
    image, file = Image.fromarray(pixels).convert(mode), io.BytesIO()
    image.save(file, "PNG")
    expected = np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    np.testing.assert_array_equal(decode_pngs(file.getvalue(), [], expected.shape), expected)


def test_any_mapping_gives_the_rounded_mean_of_its_planes():
    random = np.random.default_rng(0)
    for _ in range(200):
        planes = random.integers(256, size=(3 * random.integers(1, 4), 9, 11))
        channels = random.integers(1, len(planes) + 1)
        spare = random.integers(-1, channels, len(planes) - channels)
        mapping = random.choice([np.sort, random.permutation])([*range(channels), *spare.tolist()])
        data = b"".join(png(each.transpose(1, 2, 0)) for each in planes.reshape(-1, 3, 9, 11))
        expected = [planes[mapping == each].mean(axis=0).round() for each in range(channels)]
        image = decode_pngs(data, mapping.tolist(), (channels, 9, 11))
        np.testing.assert_array_equal(image, np.uint8(expected), strict=True)


def test_a_stacked_frame_is_decoded_once_and_its_size_is_still_checked(monkeypatch):
    decoder, files = images._PngDecoder(), [png(np.full((6, 7, 3), value)) for value in range(5)]
    decode, decoded_files = decoder._decode, []
    decoder._decode = lambda file, *size: decoded_files.append(file) or decode(file, *size)
    monkeypatch.setattr(images, "_PNG_DECODER", decoder)
    for step in range(3):
        stack = decode_pngs(b"".join(files[step : step + 3]), [], (9, 6, 7))
        assert stack[::3, 0, 0].tolist() == [step, step + 1, step + 2]
        stack[:] = 99
    assert decoded_files == files
    with pytest.raises(BadImageError, match="7 wide and 6 high"):
        decode_pngs(files[0], [], (3, 7, 6))


def test_remembered_images_take_little_memory():
    random = np.random.default_rng(0)
    decode_pngs(png(np.zeros((84, 84, 3))), [], (3, 84, 84))
    tracemalloc.start()
    try:
        for _ in range(600):  # 25 MB, with their files
            decode_pngs(png(random.integers(256, size=(84, 84, 3))), [], (3, 84, 84))
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 10_000_000


def test_a_damaged_png_leaves_no_trace_in_the_next():
    random = np.random.default_rng(0)
    for _ in range(500):
        pixels = random.integers(256, size=(3, 6, 7))
        damaged = bytearray(file := png(pixels.transpose(1, 2, 0)))
        damaged[random.integers(len(file))] ^= 1 << random.integers(8)
        with contextlib.suppress(BadImageError):
            decode_pngs(bytes(damaged), [], pixels.shape)
        np.testing.assert_array_equal(decode_pngs(file, [], pixels.shape), pixels)


def test_a_png_that_lacks_rows_is_refused():
    file = bytearray(png(np.zeros((4, 7, 3))))
    file[20:24] = (6).to_bytes(4)  # the height
    file[29:33] = zlib.crc32(file[12:29]).to_bytes(4)
    with pytest.raises(BadImageError, match="not a readable PNG"):
        decode_pngs(bytes(file), [], (3, 6, 7))


def test_gymnasium_images_are_stacked_oldest_first_as_bytes():
    reader = ObservationReader(spaces.Box(0, 255, (6, 8, 3), np.uint8), frame_stack=2)
    assert reader.sensors == (Sensor("observation", (6, 6, 8), "uint8"),)
    first = reader.read(np.full((6, 8, 3), [1, 2, 3]))
    (second,) = reader.read(np.full((6, 8, 3), [4, 5, 6]), first)
    assert first[0][:, 5, 7].tolist() == [1, 2, 3, 1, 2, 3]
    assert second[:, 0, 0].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((84, 80), (1, 84, 80)), ((3, 84, 80), (3, 84, 80)), ((4, 84, 80, 3), (12, 84, 80))],
)
def test_an_image_within_a_dict_is_a_sensor_of_its_own(shape, expected):
    space = spaces.Dict(eye=spaces.Box(0, 255, shape, np.uint8), mood=spaces.Discrete(2))
    reader = ObservationReader(space)
    assert reader.sensors == (Sensor("eye", expected, "uint8"), Sensor("mood", (2,)))
    assert [array.shape for array in reader.read(space.sample())] == [expected, (2,)]


@pytest.mark.parametrize(("kind", "size"), [("small", 128), ("nature", 512)])
def test_several_sensors_are_encoded_together(kind, size):
    sensors = (Sensor("camera", (3, 84, 84), "uint8"), Sensor("rays", (7,)), Sensor("b", (2, 3)))
    encoder = Encoder(Spec(sensors, 1), SACSettings(visual_encoder=kind))
    pixels = torch.randint(256, (5, 3, 84, 84), dtype=torch.uint8)
    vectors = [torch.zeros(5, 7), torch.zeros(5, 2, 3)]
    features = encoder([pixels, *vectors])
    assert features.shape == (5, size + 13) == (5, encoder.size)
    torch.testing.assert_close(features, encoder([pixels / 255, *vectors]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1, 1), (4, 5, 9), (2, 31, 40), (1, 32, 32)])
def test_the_small_cnn_takes_any_size_and_the_nature_cnn_says_when_it_cannot(shape):
    spec = Spec((Sensor("grid", shape),), 1)
    assert Encoder(spec, SACSettings())([torch.zeros(2, *shape)]).shape == (2, 128)
    with pytest.raises(InputError, match=r"'grid'.*visual_encoder to small"):
        Encoder(spec, SACSettings(visual_encoder="nature"))


def test_a_hundred_thousand_camera_steps_take_under_two_and_a_half_gigabytes():
    spec = Spec((Sensor("camera", (3, 84, 84), "uint8"),), 2, (3, 3))
    replay = ReplayBuffer(spec, 1000, seed=0, priority_exponent=0.6)
    arrays = [value for value in vars(replay).values() if isinstance(value, np.ndarray)]
    assert 100 * sum(array.nbytes for array in arrays + replay.observations) < 2.2e9
    assert 100_000 < default_capacity(spec) < 120_000


def launches(run):
    return (run / "run_logs" / "Player-0.launches").read_text().splitlines()


def test_a_camera_scene_is_launched_again_with_graphics(train_fake, run, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":77")
    assert train_fake("--camera", max_steps=80, num_envs=2)["status"] == "finished"
    assert launches(run) == ["headless :77", "graphics :77"]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("Xvfb"), reason="needs Xvfb")
@pytest.mark.parametrize("asked", [None, True])
def test_without_a_display_it_runs_under_xvfb(asked, train_fake, run, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    servers, close = [], graphics.VirtualDisplay.close

    def recording(self):
        assert Path(f"/tmp/.X11-unix/X{self.name[1:]}").exists()
        servers.append((self.name, self._process.pid))
        close(self)

    monkeypatch.setattr(graphics.VirtualDisplay, "close", recording)
    train_fake("--camera", {"engine.graphics": asked}, max_steps=80)
    ((name, pid),) = servers
    assert launches(run) == ["headless None"] * (not asked) + [f"graphics {name}"]
    assert not is_running(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
@pytest.mark.parametrize("engine", [{}, {"graphics": True}, {"monitor": True}])
def test_with_neither_a_camera_scene_is_refused(engine, train_fake, run, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(InputError, match=r"'Camera'.*blank.*Install xvfb.*engine.graphics"):
        train_fake("--camera", {"engine": engine}, max_steps=80)
    assert not list(run.glob("*/*.pt"))


def test_no_graphics_warns_early_with_the_sensor_and_the_flag(cli, build, run):
    command = ["train", "sac", "--env", build, "--max-steps", 80, "--no-graphics", *TINY_FLAGS]
    status, _, errors = cli(*command, "--env-args", "--camera")
    assert status == 0
    assert errors.index("'Camera'") < errors.index("--no-graphics") < errors.index("Training")
    assert "-nographics" in player_notes(run)[0]["arguments"]
