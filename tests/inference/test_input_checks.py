"""An export knows its recordings, and takes only input that is like them."""

import io
import json
import shutil
from dataclasses import replace

import msgpack
import numpy as np
import pytest
from PIL import Image, ImageOps
from support import datasets, hdf5, stored
from support.project import Project
from support.robots import packed
from support.worlds import ACTION, STATE, random_world

import robomill
from robomill.artifacts.job import Job, execute
from robomill.artifacts.registry import find_step
from robomill.cli import generate
from robomill.config.data import FrameSize
from robomill.config.export import RecordedColumn, RecordedTasks, Recordings
from robomill.data.transforms.images import resize
from robomill.evaluation.dreams import require_same_units
from robomill.inference.export import open_export
from robomill.inference.input_checks import InputChecks, require_in_range
from robomill.inference.observations import Input
from robomill.inference.predictor import Predictor
from robomill.inference.protocol import unpack
from robomill.inference.recordings import CameraMeter
from robomill.inference.served_policy import ServedPolicy
from robomill.utils.errors import ConfigError, RobomillError

CAMERA = "camera 0"
FITS = ["stretch", "crop", "pad"]


def scene(seed=0, shape=(90, 160)):
    """A fixed, reddish background with a white object somewhere in front of it."""
    cells = np.random.default_rng(0).integers(40, 200, (9, 11, 1)) * [1.2, 1, 0.7]
    image = np.array(Image.fromarray(cells.astype(np.uint8)).resize(shape[::-1], Image.BILINEAR))
    top, left = np.random.default_rng(seed).integers(5, min(shape) - 15, 2)
    image[top : top + 10, left : left + 10] = 255
    return image


def letterboxed(image, height=224, width=224, color=0, place=0.5):
    """Returns the padded image and its content. By default it pads as openpi's clients do."""
    ratio = max(image.shape[1] / width, image.shape[0] / height)
    rows, columns = int(image.shape[0] / ratio), int(image.shape[1] / ratio)
    content = np.asarray(Image.fromarray(image).resize((columns, rows), Image.BILINEAR))
    top, left = int((height - rows) * place), int((width - columns) * place)
    padded = np.full((height, width, 3), color, np.uint8)
    padded[top : top + rows, left : left + columns] = content
    return padded, content


def recordings_of(images, **keys):
    meter = CameraMeter()
    for image in images:
        meter.add(image)
    return Recordings(cameras={CAMERA: meter.result()}, **keys)


@pytest.fixture(scope="module")
def world():
    return random_world(tasks={"forecast": 1})


@pytest.fixture(scope="module")
def recordings():
    return recordings_of(map(scene, range(1, 25)))


@pytest.fixture
def seen(world, recordings):
    """Gives the image that a model of 224 x 224 gets for one that is sent."""

    def run(image, fit="stretch", recordings=recordings, strict=True):
        samples = world.processor.samples
        samples = replace(samples, clip=replace(samples.clip, frames=square(fit)))
        checks = InputChecks(samples, {CAMERA: Input("camera", ())}, recordings, strict=strict)
        return checks({CAMERA: image})[CAMERA][0]

    return run


def square(fit):
    return FrameSize(height=224, width=224, fit=fit)


def gap(one, other):
    return np.abs(one.astype(int) - other).mean()


# Images


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize(
    "padding",
    [
        {},
        {"height": 256, "width": 256},
        {"height": 100, "width": 300},
        {"place": 1},
        {"place": 0},
        {"color": 114},
        {"color": 255, "height": 480, "width": 640},
    ],
    ids=str,
)
def test_a_padded_image_becomes_the_one_that_training_saw(seen, fit, padding):
    padded, content = letterboxed(scene(), **padding)
    np.testing.assert_equal(seen(padded, fit), resize(content, square(fit)))
    assert gap(seen(padded, fit), resize(scene(), square(fit))) < 2


@pytest.mark.parametrize("fit", FITS)
def test_bars_are_found_after_a_codec_and_around_a_dark_scene(seen, fit):
    Image.fromarray(letterboxed(scene())[0]).save(coded := io.BytesIO(), "JPEG", quality=70)
    assert gap(seen(np.asarray(Image.open(coded)), fit), resize(scene(), square(fit))) < 3
    rounded = np.asarray(ImageOps.pad(Image.fromarray(scene()), (225, 225)))
    assert gap(seen(rounded, fit), resize(scene(), square(fit))) < 3
    shaded = scene()
    shaded[:12] = 0
    for image in (scene() // 25, shaded):
        padded, content = letterboxed(image)
        np.testing.assert_equal(seen(padded, fit), resize(content, square(fit)))


@pytest.mark.parametrize("fit", FITS)
def test_honest_images_are_only_resized(seen, fit):
    lamp = np.zeros((90, 160, 3), np.uint8)
    lamp[40:50, 70:90] = 200
    other_scene = np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8)
    for image in (scene(), scene() // 25, lamp, other_scene, scene(shape=(480, 848))):
        expected = resize(image, square(fit))
        np.testing.assert_equal(seen(image, fit), expected)
        np.testing.assert_equal(seen(expected, fit), expected)


def test_each_recorded_aspect_ratio_is_taken_and_so_are_recorded_bars(seen):
    mixed = recordings_of([scene(), scene(shape=(120, 90)), scene(shape=(64, 64))])
    for shape in [(90, 160), (120, 90), (100, 150)]:
        padded, content = letterboxed(scene(shape=shape), 300, 300)
        image = content if shape == (100, 150) else padded
        np.testing.assert_equal(seen(image, recordings=mixed), resize(content, square("stretch")))
    barred = letterboxed(scene())[0]
    np.testing.assert_equal(seen(barred, recordings=recordings_of([barred])), barred)
    barred = letterboxed(scene(), 120, 160)[0]  # stretched, its bars look like a client's
    own, stretched = recordings_of([barred]), resize(barred, square("stretch"))
    np.testing.assert_equal(seen(stretched, recordings=own), stretched)
    assert gap(seen(letterboxed(barred)[0], recordings=own), stretched) < 2


BAD_IMAGES = {
    "only 1 x 1 pixels": scene()[:1, :1],
    "only 9 x 16 pixels": scene()[::10, ::10],
    r"is 120 x 160 \(height x width\), and the recordings are 90 x 160": scene(shape=(120, 160)),
    "is 160 x 90": np.rot90(scene()),
    "is 64 x 64": np.full((64, 64, 3), 128, np.uint8),
    "is 100 x 100|around an image of 75 x 100": letterboxed(scene(shape=(120, 160)), 100, 100)[0],
    "around an image of 168 x 224": letterboxed(scene(shape=(120, 160)))[0],
    "around an image of 74 x 224": letterboxed(scene(shape=(50, 150)))[0],
    "around an image of 90 x 90": letterboxed(scene(shape=(90, 90)), 90, 160)[0],
    "values 0, 1: it is blank, or floats": (scene() / 255).astype(np.uint8),
    "values 0: it is blank": (scene() / 256).astype(np.uint8),
    "values 0, 1, 2, 255": ((scene() / 255 - 0.45) / 0.23).astype(np.int8).view(np.uint8),
    "upside down": scene()[::-1],
    "mirrored": scene()[:, ::-1],
    "turned by 180°": letterboxed(scene()[::-1, ::-1], 256, 256)[0],
    "BGR order": scene()[..., ::-1],
}


@pytest.mark.parametrize("message", BAD_IMAGES)
def test_an_image_that_cannot_be_right_is_refused(seen, message):
    with pytest.raises(RobomillError, match=message):
        seen(BAD_IMAGES[message])


def test_what_training_saw_is_never_refused(seen, recordings):
    with pytest.raises(RobomillError, match=r"with frames\.fit=pad"):
        seen(resize(scene(), square("stretch")), "pad")
    assert seen(scene()[:, ::-1], recordings=replace(recordings, mirrored=True)).any()
    mask = scene() // 255
    assert seen(mask, recordings=recordings_of([mask])).max() == 1


@pytest.mark.parametrize("message", BAD_IMAGES)
def test_without_strict_any_image_is_taken(seen, message):
    assert seen(BAD_IMAGES[message], strict=False).shape == (224, 224, 3)


def test_without_strict_bars_are_still_cut_off(seen):
    padded, content = letterboxed(scene()[::-1])
    np.testing.assert_equal(seen(padded, strict=False), resize(content, square("stretch")))


def test_a_scene_that_fades_into_the_dark_is_not_cropped(seen):
    dusk = np.full((224, 224, 3), 10, np.uint8)
    dusk[:98] = 2  # as many rows as a client's bars take
    dusk[1:98:2] = 3
    np.testing.assert_equal(seen(dusk), dusk)


def test_a_moved_camera_and_other_daylight_are_not_refused(seen):
    for shift in range(-40, 41, 4):
        assert seen(np.roll(scene(), (shift // 2, shift), (0, 1))).any()
    gray = [scene(seed)[..., 1:2] * 0.9 for seed in range(25)]
    warm = recordings_of((image * [1.05, 1, 0.95]).astype(np.uint8) for image in gray[1:])
    assert seen((gray[0] * [0.95, 1, 1.05]).astype(np.uint8), recordings=warm).any()


def test_sides_that_were_rounded_keep_their_aspect_ratio(seen):
    for shape in [(480, 832), (128, 224), (192, 352)]:
        image = scene(shape=shape)
        np.testing.assert_equal(seen(image), resize(image, square("stretch")))


@pytest.mark.parametrize(
    "odd",
    [scene() * 0, scene() // 60, letterboxed(scene(shape=(30, 160)), 90, 160)[0]],
    ids=["black", "dark", "barred"],
)
def test_odd_training_frames_turn_no_check_off(seen, odd):
    recordings = recordings_of([odd, scene(1), scene(2)])
    padded, content = letterboxed(scene())
    np.testing.assert_equal(seen(padded, recordings=recordings), resize(content, square("stretch")))
    with pytest.raises(RobomillError, match="floats were cast"):
        seen(scene() // 255, recordings=recordings)


def test_a_model_without_actions_crops_any_image_as_training_did(world, recordings):
    samples, size = world.processor.samples, square("crop")
    samples = replace(samples, actions=None, clip=replace(samples.clip, frames=size))
    checks = InputChecks(samples, {CAMERA: Input("camera", ())}, recordings)
    portrait = scene(shape=(160, 90))
    np.testing.assert_equal(checks({CAMERA: portrait})[CAMERA][0], resize(portrait, size))


def test_generate_cuts_the_bars_off_a_file(world, recordings, tmp_path, monkeypatch):
    filming, films = (
        generate.VideoRequest(Predictor(world.pipeline, None, "main", recordings), 10),
        [],
    )

    def film(image):
        Image.fromarray(image).save(path := tmp_path / "first.png")
        filming.write(tmp_path / "out.mp4", {"--image": [str(path)]}, None, 8, 0)

    def write_video(path, images, rate):
        path.touch()
        films.append(np.array(list(images)))

    monkeypatch.setattr(generate, "write_video", write_video)
    for image in letterboxed(scene()):
        film(image)
    np.testing.assert_equal(*films)
    with pytest.raises(RobomillError, match=r"first\.png: camera 0 is 90 x 90"):
        film(scene()[:, :90])
    with pytest.raises(RobomillError, match="floats were cast"):
        film(scene() // 255)


# Numbers and text

ARM = RecordedColumn(  # x in meters, a joint in radians, one that hardly moves, and a constant
    min=[0.3, -1.5, -0.001, 0],
    max=[0.6, 2.0, 0.001, 0],
    example=[0.4, 1, 0, 0],
    checked=[0, 1, 2],
    min_norm=0.5,
)


@pytest.mark.parametrize(
    ("row", "channel"),
    [
        ([0.4, 1, 0, 0], None),
        ([1.2, -3.1, 0.2, 0], None),
        ([0.4, 1, 0, 900], None),
        ([0, 0, 0, 0], None),
        ([400, 1000, 0, 0], 0),
        ([40, 1, 0, 0], 0),
        ([0.4, 57.3, 0, 0], 1),
        ([0.0004, 0.001, 0, 0], 0),
        ([0.4, 1, 1.7e9, 0], 2),
    ],
)
def test_only_values_in_other_units_are_refused(row, channel):
    if channel is None:
        assert require_in_range("state", np.array([row]), ARM) is None
    else:
        with pytest.raises(RobomillError, match=f"in channel {channel}, where the recordings have"):
            require_in_range("state", np.array([row]), ARM)


def test_degrees_are_refused_beside_millimeters():
    pose = RecordedColumn(min=[200, -1.5], max=[600, 2], example=[400, 0], checked=[0, 1])
    assert require_in_range("state", np.array([[900, -6.3]]), pose) is None
    with pytest.raises(RobomillError, match="is 90 in channel 1"):
        require_in_range("state", np.array([[400, 90]]), pose)


@pytest.fixture(scope="module")
def policy():
    return random_world(relative=True, tasks={"forecast": 0, "policy": 1})


@pytest.mark.parametrize(
    "value",
    [np.array([0, 1], "M8[ns]"), np.array([0, 1], "m8[s]"), np.array(["1", "2"]), [1j, 2]],
    ids=str,
)
def test_only_real_numbers_are_a_state(policy, value):
    for ask in (policy.predict, ServedPolicy(policy).answer):
        with pytest.raises(RobomillError, match="state is no array of numbers"):
            ask({CAMERA: scene(), STATE: value})


def test_a_dream_refuses_actions_in_other_units_than_its_worlds():
    world = random_world()
    low = [0.0] * world.processor.actions_shape[1]
    column = RecordedColumn(min=low, max=[1.0] * len(low), example=low, checked=[0])
    world = Predictor(world.pipeline, None, "main", Recordings(actions=column))
    actions = np.full((9, len(low)), 1.5)
    assert require_same_units(world, actions) is None
    with pytest.raises(ConfigError, match=r"is 1500 in channel 0.*dataset\.action"):
        require_same_units(world, 1000 * actions)


def test_a_lone_date_does_not_arrive_as_a_number(policy):
    request = {CAMERA: scene(), "x": 0.5, "when": np.datetime64(1, "ns")}
    with pytest.raises(RobomillError, match="when is no array of numbers"):
        served = ServedPolicy(policy, [f"x,when={STATE}"])
        served.answer(unpack(msgpack.packb(request, default=packed)))


def test_a_task_is_needed_only_where_training_had_several(world):
    def task(given, **keys):
        tasks = RecordedTasks(**{"count": 2, "only": None, "has_default": False} | keys)
        return InputChecks(world.processor.samples, {}, Recordings(), tasks).task(given)

    assert task(None, count=1, only="push") == task("", count=1, only="push") == "push"
    assert (task("pull", count=1, only="push"), task("", has_default=True)) == ("pull", "")
    for given, has_default in [(None, True), ("", False), (" | ", False)]:
        with pytest.raises(RobomillError, match="learned from 2 different prompts"):
            task(given, has_default=has_default)


# Orientation


def test_the_server_must_be_told_how_a_client_orients_images_if_training_flipped(policy):
    model = Predictor(policy.pipeline, None, "main", Recordings(format="libero", flip="vertical"))
    upright, rest = scene(), {STATE: [0.25, 0.5], "seed": 0}
    expected, recorded = model.predict({CAMERA: upright} | rest)[ACTION], upright[::-1]
    with pytest.raises(RobomillError, match="--flip horizontal if it turns them by 180°"):
        ServedPolicy(model).answer({CAMERA: upright} | rest)
    assert ServedPolicy(model).metadata["needs_flip"]
    sent = {"none": upright, "vertical": recorded, "horizontal": recorded[::-1, ::-1]}
    for flip, image in sent.items():
        request = {CAMERA: image.transpose(2, 0, 1)} | rest
        np.testing.assert_equal(
            ServedPolicy(model, flip=flip, limits=None).answer(request)["actions"], expected
        )
        reply = ServedPolicy(model, limits=None).answer(request | {"flip": flip})
        np.testing.assert_equal(reply["actions"], expected)
    with pytest.raises(RobomillError, match="flip 180 is none of"):
        ServedPolicy(model).answer(request | {"flip": 180})


# The export step


@pytest.mark.slow
def test_an_export_describes_each_source_of_a_mixture(tmp_path):
    datasets.write_v2(tmp_path / "data", images=True)
    hdf5.write_libero(tmp_path / "lab.hdf5")
    keys = [f"+dataset.others.lab.source={tmp_path}/lab.hdf5"]
    keys += ["model=flashwam", "model.text=false", "model.expert.width=12", "train.steps=0"]
    keys += ["model.expert.ffn_width=8", "dataset.others.lab.row_step=2", "window.frames=5"]
    export = Project(tmp_path).build("export", *keys, "evaluate.videos=0").out
    lab = robomill.open_dataset(tmp_path / "lab.hdf5")[0]
    main, other = (ServedPolicy(open_export(export, dataset=n)).metadata for n in ("main", "lab"))
    assert main["inputs"][datasets.CAMERA]["recorded_shapes"] == [(64, 64, 3)]
    assert (main["inputs"][datasets.CAMERA]["max"], main["training_flip"]) == (200, "none")
    assert (main["action_min"][1:], main["inputs"]["observation.state"]["min"][1]) == ([0, 0.5], 0)
    camera = lab.cameras[0]
    assert other["inputs"][camera]["recorded_shapes"] == [lab.frames(camera, [0]).shape[1:]]
    assert (other["training_flip"], len(other["action_max"])) == ("vertical", 3)
    card = (export / "README.md").read_text()
    assert "was recorded at 64 × 64" in card and "`dataset.flip=vertical`" in card  # noqa: RUF001
    observation = {datasets.CAMERA: datasets.picture(1, 2), "observation.state": [500, 1000]}
    with pytest.raises(RobomillError, match=r"observation\.state is 500 in channel 0"):
        robomill.load(export).predict(observation)
    assert np.isfinite(robomill.load(export, strict=False).predict(observation)["action"]).all()


@pytest.mark.slow
def test_the_source_may_go_away_between_preflight_and_the_export(tmp_path):
    project, keys = Project(tmp_path), ["train.steps=0", "evaluate.videos=0"]
    datasets.write_v2(project.data, images=True)
    plan = project.plan(*keys)
    project.build("evaluate", *keys)
    assert project.plan(*keys).links["export"] == plan.links["export"]
    shutil.rmtree(project.data)
    job = Job.read(plan.results.write_spec(plan.specs[plan.links["export"]]))
    execute(job, find_step("export").run)
    assert open_export(job.out).checks.recordings.cameras[datasets.CAMERA].shapes == [(64, 64)]


def test_a_training_of_the_last_release_gets_an_export_that_knows_its_recordings(tmp_path):
    for name in ("inputs", "results"):
        stored.unpack(name, tmp_path)
    project = stored.WorldModel(tmp_path)
    results = project.plan().results
    trained = list(results.artifacts("stage", "train"))
    export = project.build("export", "sampling.steps=1").out
    assert list(results.artifacts("stage", "train")) == trained
    settings = json.loads((export / "export.json").read_text())
    assert settings["recordings"]["main"]["cameras"][datasets.CAMERA]["shapes"] == [[64, 64]]
    model, image = robomill.load(export), datasets.picture(1, 2)
    seen = {"action": datasets.actions(1, 4), "task": datasets.TASKS[0]}
    padded = np.pad(image, [(0, 0), (16, 16), (0, 0)])
    np.testing.assert_equal(*(model.predict(seen | {datasets.CAMERA: x}) for x in (image, padded)))
    seen[datasets.CAMERA] = image
    with pytest.raises(RobomillError, match="learned from 2 different prompts"):
        model.predict(seen | {"task": None})
    with pytest.raises(RobomillError, match="action is 1000 in channel 0"):
        model.predict(seen | {"action": 1000 * seen["action"]})
