"""Holds the LeRobot reader and robomill's writers to LeRobot 0.7.1. Exits with 1 if they differ.

LeRobot's pins exclude ours, so this runs outside CI, and calls itself in an environment of its own,
which saves every row as LeRobot gives it. From the checkout, with any clean v3.0 datasets:

    micromamba create -p ../peer -c conda-forge python=3.12 pip 'pytorch=*=cpu*' torchvision
    ../peer/bin/python -m pip install 'lerobot[dataset]==0.7.1'
    .venv/bin/python tests/peers/lerobot_datasets.py ../peer/bin/python DATASET...

To these it adds a demo dataset and a recording of trials, which robomill writes, and depth datasets
that LeRobot writes. Recorded rollouts are a DATASET: results/experiments/NAME/rollouts/dataset.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

DEMO_EPISODES = 3
DEPTH = "observation.images.depth"
DEPTH_KINDS = [(store, unit) for store in ("image", "video") for unit in ("mm", "m")]
NEAREST = 0.01  # metres: what LeRobot gives in a video where robomill gives 0, for not measured
TOLERANCE = 1e-5  # metres: LeRobot undoes the logarithm in float32


def write_depth(root, store, unit):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    features = {
        DEPTH: {"dtype": store, "shape": (64, 80, 1), "names": ["height", "width", "channels"]},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
    }
    features[DEPTH]["info"] = {"is_depth_map": True}
    dataset = LeRobotDataset.create("local/depth", 10, features, root=root, video_backend="pyav")
    random = np.random.default_rng(0)
    for length in (7, 9):
        for _ in range(length):
            millimetres = random.integers(-500, 9000, (64, 80, 1)).clip(0).astype(np.uint16)
            depth = millimetres if unit == "mm" else np.float32(millimetres / 1000)
            action = random.random(2, np.float32)
            dataset.add_frame({DEPTH: depth, "action": action, "task": f"look {length} times"})
        dataset.save_episode()
    dataset.finalize()


def save_rows(root, path):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/any", root=root, video_backend="pyav", depth_output_unit="m")
    columns = {"task": []} | {
        n: [] for n, f in dataset.features.items() if f["dtype"] != "language"
    }
    for index in range(len(dataset)):
        row = dataset[index]
        for name, values in columns.items():
            value = np.asarray(row[name])
            if name in dataset.meta.depth_keys:
                value = value[0]
            elif name in dataset.meta.camera_keys:
                value = np.rint(value.transpose(1, 2, 0) * 255).astype(np.uint8)
            values.append(value)
    np.savez(path, **columns)


def as_peer(scratch, *roots):
    for store, unit in DEPTH_KINDS:
        write_depth(Path(scratch, f"depth-{store}-{unit}"), store, unit)
    for number, root in enumerate(roots):
        save_rows(root, Path(scratch, f"{number}.npz"))


def differences(root, theirs):
    """The largest of each kind, over all rows."""
    import robomill

    episodes = list(robomill.open_dataset(root).values())
    tasks = [task for episode in episodes for task in episode.row_tasks]
    found = {"tasks": int(tasks != theirs.pop("task").tolist())}
    for name, values in theirs.items():
        if name in episodes[0].depths:
            kind, ours = "depth", [e.depth(name, range(len(e))) for e in episodes]
            if "video" in root.name:
                ours = [own.clip(NEAREST) for own in ours]
        elif name in episodes[0].cameras:
            kind, ours = "frames", [e.frames(name, range(len(e))) for e in episodes]
        else:
            kind, ours = "columns", [e.column(name) for e in episodes]
        gap = np.abs(np.concatenate(ours).astype(np.float32) - values).max()
        found[kind] = float(np.maximum(found.get(kind, 0), gap))
    return len(tasks), found


def demo_is_as_played(theirs):
    from robomill.envs.pusht.record import episode_seed, play_episode

    played = [play_episode(episode_seed(0, number)) for number in range(DEMO_EPISODES)]
    return all(np.array_equal(np.concatenate([p[n] for p in played]), theirs[n]) for n in played[0])


def record_trials(root):
    """Two sessions of two policies, with a small and a large camera and a dropped episode."""
    from robomill.config.export import TrialFormat
    from robomill.data.formats.lerobot.recorder import Recorder

    sizes = {"observation.images.wrist": (48, 64), "observation.images.top": (480, 640)}
    random, state = np.random.default_rng(0), "observation.state"
    for policy, lengths in {"first": (40, 5), "second": (33,)}.items():
        trials = TrialFormat(policy=policy, fps=30, cameras=[*sizes], action="action", state=state)
        with Recorder(root, trials) as recorder:
            for length in (*lengths, 3):
                recorder.start_episode(f"move {length} times")
                for _ in range(length):
                    seen = {n: random.integers(0, 256, (*s, 3), np.uint8) for n, s in sizes.items()}
                    recorder.add(seen | {state: random.random(6)}, random.random(6))
                if length in lengths:
                    recorder.end_episode(success=length > 5)


def main(peer, *sources):
    from robomill.envs.pusht.record import record_pusht

    with TemporaryDirectory() as scratch:
        demo = Path(scratch, "demo")
        record_pusht(demo, episodes=DEMO_EPISODES, seed=0, workers=1)
        record_trials(trials := Path(scratch, "trials"))
        roots = [Path(source).absolute() for source in sources] + [demo, trials]
        roots += [Path(scratch, f"depth-{store}-{unit}") for store, unit in DEPTH_KINDS]
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": f"{scratch}/cache"}
        subprocess.run([peer, __file__, "--peer", scratch, *roots], env=offline, check=True)
        agree = True
        for number, root in enumerate(roots):
            theirs = dict(np.load(Path(scratch, f"{number}.npz")))
            if root == demo:
                agree &= (same := demo_is_as_played(theirs))
                print(f"LeRobot reads the demo as it was played: {same}")
            rows, found = differences(root, theirs)
            print(f"{root.name}: {rows} rows;", ", ".join(f"{k} {v:.3g}" for k, v in found.items()))
            agree &= all(gap <= TOLERANCE * (kind == "depth") for kind, gap in found.items())
    return 0 if agree else 1


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(as_peer(*sys.argv[2:]) if sys.argv[1] == "--peer" else main(*sys.argv[1:]))
