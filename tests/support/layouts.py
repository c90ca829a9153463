"""Small video folders, unified scenes and annotated episodes, numbered like `datasets`."""

import csv
import json
from functools import partial
from itertools import product

import numpy as np
import zarr
from PIL import Image

from support.datasets import FPS, LENGTHS, SIDE, actions, picture, pictures_of, states, write_video

CAPTIONS = [
    "stack the cups",
    'say "stop", then\nwait',
    "öffne die <b>Lade</b> & warte",
    "wipe, dry",
]
FAST = {"g": "1", "preset": "ultrafast"}
VIDEO_ONLY = ["model.tasks.world_model=0"]


def write_video_folder(folder, style="metas", lengths=LENGTHS, captions=CAPTIONS):
    """`style` is metas, csv (which adds the columns `rain` and `take`), or bare."""
    rows = [["file_name", "text", "rain", "take"]]
    for episode, length in enumerate(lengths):
        video = {"metas": "videos/", "csv": "gr1/", "bare": ""}[style] + f"{episode}.mp4"
        caption = captions[episode % len(captions)]
        write_video(folder / video, pictures_of(episode, length), options=FAST)
        rows.append([video, caption, is_rainy(episode), episode + 1])
        if style == "metas":
            (folder / "metas").mkdir(exist_ok=True)
            (folder / f"metas/{episode}.txt").write_text(caption + "\n", encoding="utf-8")
    if style == "csv":
        with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return folder


def is_rainy(scene):
    return scene % 2 == 0


def split_of(scene):
    """Scenes 2 and 3 of every six are held out, so that four have both weathers in both splits."""
    return "val" if scene % 6 in (2, 3) else "train"


def scene_folder(folder, scene):
    return folder / split_of(scene) / f"scene_{scene:03d}"


def camera_name(view):
    return f"camera_{view:02d}"


def view_picture(scene, view, frame):
    """`numbers_in` gives (16 scene + view, frame). From scene 16 on, the blue differs instead."""
    pixels = picture(scene % 16 * 16 + view, frame)
    pixels[..., 2] += scene // 16 % 16 * 8
    return pixels


def calibration(scene, view, frames):
    """Intrinsics, and poses from camera to world: a ring of cameras that drives and turns."""
    intrinsics, poses = np.tile(np.eye(3), (frames, 1, 1)), np.tile(np.eye(4), (frames, 1, 1))
    for frame in range(frames):
        focal, yaw = 50 + view + frame / 10, view / 2 + frame / 50
        cos, sin = np.cos(yaw), np.sin(yaw)
        intrinsics[frame, :2] = [[focal, 0, SIDE / 2], [0, focal + 1, SIDE / 2 - 1]]
        poses[frame, :3] = [[cos, 0, sin, view / 10], [0, 1, 0, scene], [-sin, 0, cos, frame]]
    return intrinsics, poses


def write_unified(
    folder,
    scenes=6,
    cameras=11,
    frames=5,
    storage="videos",
    *,
    transform="cam2world",
    calibrated=True,
    captions=CAPTIONS,
    nested=True,
):
    """Scene n is episode n. `cameras` is a count or names; `captions=None` leaves text out."""
    names = list(map(camera_name, range(cameras)) if isinstance(cameras, int) else cameras)
    for scene in range(scenes):
        place = scene_folder(folder, scene) if nested else folder / f"scene_{scene:03d}"
        text = {"caption": captions[scene % len(captions)]} if captions else {}
        metadata = {
            "info": {"name": place.name, "storage": storage},
            "cameras": names,
            "resolution": [SIDE, SIDE],
            "num_frames": frames,
            "framerate": FPS,
            "rgb": {"extension": "mp4" if storage == "videos" else "png"},
            "extrinsics": {"transform": transform},
            "specific": {"rain": is_rainy(scene), **text},
        }
        _write_json(place / "metadata.json", metadata)
        for view, name in enumerate(names):
            pictures = [view_picture(scene, view, frame) for frame in range(frames)]
            _write_pictures(place / "rgb" / name, pictures, storage)
            if calibrated:
                intrinsics, poses = calibration(scene, view, frames)
                arrays = {
                    "camera": np.array([name] * frames),
                    "timestep": np.arange(frames),
                    "intrinsics": intrinsics,
                    "extrinsics": poses if transform == "cam2world" else np.linalg.inv(poses),
                }
                _write_lowdim(place / "lowdim" / name, arrays, storage)
    return folder


write_scenes = partial(write_unified, scenes=4, cameras=2)


def raw_rows(episode, count):
    """Six channels that tell the episode and the raw row."""
    return np.array([[episode, row, 0.5, -row, row / 4, 1] for row in range(count)])


def write_annotated(folder, style="droid", lengths=LENGTHS, *, numbers=None, captions=CAPTIONS):
    """`style` is droid (three cameras, three raw rows a frame) or bridge (one action too few).

    `numbers` name the files, and are by default the episodes' places.
    """
    for episode, length in enumerate(lengths):
        number = numbers[episode] if numbers else episode
        name = f"{split_of(episode)}/{number}"
        stems = ["0", "1", "2"] if style == "droid" else ["rgb"]
        for view, stem in enumerate(stems):
            pictures = [view_picture(episode, view, frame) for frame in range(length)]
            write_video(folder / f"videos/{name}/{stem}.mp4", pictures, options=FAST)
        record = {
            "texts": [captions[episode % len(captions)]],
            "episode_id": number,
            "videos": [{"video_path": f"videos/{name}/{stem}.mp4"} for stem in stems],
            "latent_videos": [{"latent_video_path": f"latent_videos/{name}/0.pt"}],
        }
        if style == "droid":
            raw = raw_rows(episode, 3 * length - episode % 3)
            record |= {
                "success": episode % 2,
                "video_length": length,
                "raw_length": len(raw),
                "states": states(episode, length).tolist(),
                "action.cartesian_position": raw.tolist(),
                "action.gripper_position": (raw[:, 1] / 100).tolist(),
            }
        else:
            record |= {
                "action": actions(episode, length - 1).tolist(),
                "state": states(episode, length).tolist(),
            }
        _write_json(folder / f"annotation/{name}.json", record)
    return folder


def write_recorded(folder, lengths=(4, 5), *, video_fps=30, extra_frames=2, cameras=2):
    """As Diffusion Policy records a real robot: rows at FPS, and videos at a rate of their own."""
    episodes = list(enumerate(lengths))
    arrays = {
        "data/action": np.concatenate([actions(*e) for e in episodes]),
        "data/timestamp": np.concatenate(
            [1.7e9 + 99 * e + np.arange(n) / FPS for e, n in episodes]
        ),
        "meta/episode_ends": np.cumsum(lengths),
    }
    group = zarr.open_group(folder / "replay_buffer.zarr", mode="w", zarr_format=2)
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=(6, *values.shape[1:]))
    for (episode, length), view in product(episodes, range(cameras)):
        count = (length - 1) * video_fps // FPS + 1 + extra_frames
        pictures = [view_picture(episode, view, frame) for frame in range(count)]
        write_video(folder / f"videos/{episode}/{view}.mp4", pictures, fps=video_fps)
    return folder


def edit_json(path, **changes):
    _write_json(path, json.loads(path.read_text()) | changes)


def _write_pictures(place, pictures, storage):
    if storage == "videos":
        write_video(place.with_name(f"{place.name}.mp4"), pictures, options=FAST)
        return
    place.mkdir(parents=True, exist_ok=True)
    for frame, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(place / f"{frame:010d}.png")


def _write_lowdim(place, arrays, storage):
    (place.parent if storage == "videos" else place).mkdir(parents=True, exist_ok=True)
    if storage == "videos":
        np.savez(f"{place}.npz", **arrays)
        return
    for frame in arrays["timestep"]:
        np.savez(place / f"{frame:010d}.npz", **{key: rows[frame] for key, rows in arrays.items()})


def _write_json(path, record):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=2))
