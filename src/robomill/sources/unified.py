"""One folder a scene: `metadata.json`, pictures in `rgb/`, and the cameras' places in `lowdim/`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from robomill.errors import EpisodeError, SourceError, some
from robomill.sources.episode import CALIBRATION, Attribute, Episode, Finding
from robomill.sources.fingerprint import VIDEO_SUFFIXES
from robomill.sources.folders import (
    Folder,
    composed,
    files_below,
    is_visible,
    natural,
    numbered,
    probes,
    split_suffix,
    walk,
)
from robomill.sources.images import IMAGE_SUFFIXES
from robomill.sources.reader import SHARED, Entry, Listing, Part, Reader
from robomill.sources.unified_scene import METADATA, Scene, UnifiedEpisode, has_matrices

SEARCH_DEPTH = 3  # split, group, scene
PROBED_SCENES = 8
FIRST_LOWDIM = re.compile(r"(|.*?/)lowdim/[^/]+(/0+)?\.(?i:npz)", re.DOTALL)
"""A camera's only file, or that of its frame 0. The group is the scene's prefix."""


class UnifiedReader(Reader):
    name = "unified"
    version = 2

    @staticmethod
    def recognises(root: Path) -> bool:
        found = _scene_folders(root, SEARCH_DEPTH)
        return any(METADATA in folder.files and folder.folders for folder in found)

    @classmethod
    def listing_files(cls, names: Sequence[str]) -> list[str]:
        names = list(filter(is_visible, names))
        first = [match for name in names if (match := FIRST_LOWDIM.fullmatch(name))]
        probed = probes(sorted({match[1] for match in first}), PROBED_SCENES)
        metadata = [name for name in names if name.rpartition("/")[2] == METADATA]
        return metadata + [match[0] for match in first if match[1] in probed]

    def listing(self) -> Listing:
        prefixes = {
            folder.prefix.rstrip("/"): folder.prefix for folder in _scene_folders(self.root)
        }
        lowdim: list[str] = []
        entries, scenes, faults, stated = {}, [], [], {}
        attributes: dict[str, Attribute] = {}
        for number, name in numbered(prefixes).items():
            parts = {SHARED: Part(files=[prefixes[name] + METADATA])}
            own = files_below(self.root, f"{prefixes[name]}lowdim/")
            lowdim += filter(FIRST_LOWDIM.fullmatch, own)
            try:
                scene = Scene.read(self.root / parts[SHARED].files[0])
            except EpisodeError as error:  # it is raised again when the episode is read
                entries[number] = Entry(id=number, declared_length=None, parts=parts)
                faults.append(error)
                continue
            parts |= self._parts(prefixes[name], scene, own)
            entries[number] = Entry(id=number, declared_length=scene.frames, parts=parts)
            attributes |= scene.attributes(name)
            scenes.append((scene, parts))
            if scene.fps:
                stated[number] = scene.fps
        if not scenes:
            reason = faults[0] if faults else f"No folder in it has {METADATA} and rgb/."
            raise SourceError(f"{self.root} has no readable scene. {reason}")
        declared = dict.fromkeys(camera for scene, _ in scenes for camera in scene.cameras)
        cameras = [c for c in declared if any(c in p and p[c].files for _, p in scenes)]
        in_frames = {c for scene, _ in scenes if not scene.in_videos for c in scene.cameras}
        columns = [CALIBRATION.format(camera=camera) for camera in cameras]
        probed = set(self.listing_files(lowdim))
        rates = set(stated.values())
        findings = []
        if absent := [camera for camera in declared if camera not in cameras]:
            message = f"The scenes declare {some(absent)}, for which none has pictures."
            findings.append(Finding("absent_camera", "warning", message))
        if len(rates) > 1:
            message = f"The scenes differ in rate: {some(f'{r:g}' for r in sorted(rates))} fps."
            findings.append(Finding("mixed_rates", "warning", message))
        return Listing(
            format=self.name,
            fps=rates.pop() if len(rates) == 1 else None,
            cameras=cameras,
            video_cameras=[camera for camera in cameras if camera not in in_frames],
            columns=[
                name
                for name in columns
                if (files := {p[name].files[1] for _, p in scenes if name in p})
                and (not files & probed or any(has_matrices(self.root / f) for f in files & probed))
            ],
            entries=entries,
            findings=findings,
            attributes=list(attributes),
            rates=stated,
        )

    def episode(self, entry: Entry) -> Episode:
        return UnifiedEpisode(self.root, entry)

    def _parts(self, prefix: str, scene: Scene, in_lowdim: list[str]) -> dict[str, Part]:
        """A calibration's files are its camera's first, for the size, and then its own."""
        kinds = VIDEO_SUFFIXES if scene.in_videos else IMAGE_SUFFIXES
        suffixes = (scene.extension,) if scene.extension in kinds else kinds
        pictures = _by_camera(
            files_below(self.root, f"{prefix}rgb/"), f"{prefix}rgb/", scene, suffixes
        )
        lowdim = _by_camera(in_lowdim, f"{prefix}lowdim/", scene, (".npz",))
        parts = {camera: Part(files=files) for camera, files in pictures.items()}
        for camera, files in lowdim.items():
            if files and pictures[camera]:
                name = CALIBRATION.format(camera=camera)
                parts[name] = Part(files=[pictures[camera][0], *files])
        return parts


def _scene_folders(root: Path, depth: float = math.inf) -> Iterator[Folder]:
    """One that lost its metadata or its pictures is still a scene, so that it is reported."""

    def is_scene(folder: Folder) -> bool:
        # Above scenes, a metadata.json describes the dataset or the split.
        is_bare = METADATA in folder.files and not folder.folders
        return is_bare or "rgb" in folder.folders or "lowdim" in folder.folders

    found = walk(root, enter=lambda f: not is_scene(f) and f.prefix.count("/") < depth)
    return filter(is_scene, found)


def _by_camera(
    files: list[str], prefix: str, scene: Scene, suffixes: tuple[str, ...]
) -> dict[str, list[str]]:
    """Each camera's one file, or its file for each frame."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for file in sorted(files):
        stem, suffix = split_suffix(composed(file[len(prefix) :]))
        camera, _, frame = (stem, "", "0") if scene.in_videos else stem.rpartition("/")
        if suffix in suffixes and frame.isdigit():
            found[camera][frame] = file
    frames = {camera: found[composed(camera)] for camera in scene.cameras}
    return {camera: [own[n] for n in sorted(own, key=natural)] for camera, own in frames.items()}
