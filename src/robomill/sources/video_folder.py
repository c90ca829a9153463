"""Videos, each an episode, with captions in text files or in a table, or with none."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from robomill.errors import EpisodeError, SourceError, some
from robomill.sources.caption_table import Row
from robomill.sources.episode import Episode, Finding, Frames
from robomill.sources.fingerprint import VIDEO_SUFFIXES
from robomill.sources.folders import (
    composed,
    files_below,
    numbered,
    refusing_the_source,
    split_suffix,
    walk,
)
from robomill.sources.limits import MOST_CAPTION_BYTES
from robomill.sources.reader import SHARED, Entry, Listing, Part, Reader
from robomill.sources.splits import folder_split
from robomill.sources.text_files import read_text, tidy
from robomill.sources.video import index_video
from robomill.sources.video_captions import Captions, is_table

CAMERA = "video"


class VideoFolderReader(Reader):
    name = "video_folder"
    version = 2

    @staticmethod
    def recognises(root: Path) -> bool:
        """Deeper videos with no captions more likely belong to a broken dataset, or to several."""
        near = walk(root, enter=lambda folder: not folder.prefix)
        return (root / "metas").is_dir() or any(
            name.lower().endswith(VIDEO_SUFFIXES) or (is_table(name) and not folder.prefix)
            for folder in near
            for name in folder.files
        )

    @classmethod
    def listing_files(cls, names: Sequence[str]) -> list[str]:
        return list(filter(is_table, names))

    def listing(self) -> Listing:
        files = files_below(self.root)
        videos, findings = self._videos(files)
        with refusing_the_source():
            captions = Captions(self.root, files, videos)
        findings += captions.findings
        entries, attributes = {}, {"path": None}
        for number, stem in numbered(videos).items():
            video, text = videos[stem], captions.texts.get(stem)
            details = _details(video, captions.rows.get(stem, []))
            if text:
                del details["caption"]
            attributes |= dict.fromkeys(details["attributes"])
            # The video gives the length, so every stream needs it.
            shared = Part(files=[video, text] if text else [video], details=details)
            entries[number] = Entry(
                id=number, declared_length=None, parts={SHARED: shared, CAMERA: Part()}
            )
        return Listing(
            format=self.name,
            fps=None,
            cameras=[CAMERA],
            video_cameras=[CAMERA],
            columns=[],
            entries=entries,
            findings=findings,
            attributes=list(attributes),
        )

    def episode(self, entry: Entry) -> Episode:
        return VideoEpisode(self.root, entry)

    def _videos(self, files: list[str]) -> tuple[dict[str, str], list[Finding]]:
        """Paths by their stem."""
        found = sorted(name for name in files if name.lower().endswith(VIDEO_SUFFIXES))
        findings = []
        if (self.root / "metas").is_dir() and (self.root / "videos").is_dir():
            if stray := [name for name in found if not name.startswith("videos/")]:
                message = f"Videos outside videos/ are not read: {some(stray)}."
                findings.append(Finding("stray_files", "warning", message))
            found = [name for name in found if name.startswith("videos/")]
        videos: dict[str, str] = {}
        for name in found:
            if (other := videos.setdefault(composed(split_suffix(name)[0]), name)) != name:
                raise SourceError(
                    f"{self.root} has both {other} and {name}, which would be one episode. "
                    "Remove or rename one."
                )
        if not videos:
            raise SourceError(f"{self.root} holds no videos ({some(VIDEO_SUFFIXES)}).")
        return videos, findings


class VideoEpisode(Episode):
    def __init__(self, root: Path, entry: Entry) -> None:
        super().__init__(entry.id, [CAMERA])
        shared = entry.parts[SHARED]
        video, *text_file = (root / name for name in shared.files)
        if "conflict" in shared.details:
            raise EpisodeError(
                "task_mismatch",
                f"The metadata table has different rows for {video}. Keep only one.",
            )
        self.attributes = dict(shared.details["attributes"])
        self._video, _ = index_video(video)
        self._task: str = shared.details.get("caption", "")
        if text_file:
            self._task = tidy(read_text(text_file[0], MOST_CAPTION_BYTES))

    def __len__(self) -> int:
        return len(self._video.stamps)

    @property
    def columns(self) -> list[str]:
        return []

    @property
    def row_tasks(self) -> list[str]:
        return [self._task] * len(self)

    def _read_column(self, name: str) -> NDArray[Any]:
        raise KeyError(name)

    def _open_camera(self, name: str) -> Frames:
        return self._video


def _details(video: str, rows: list[Row]) -> dict[str, Any]:
    """Several rows may add to each other."""
    stated = {name: value for row in rows for name, value in row.attributes.items()}
    captions = sorted({row.caption for row in rows} - {""})
    details: dict[str, Any] = {
        "attributes": {"path": composed(video)} | folder_split(video) | stated,
        "caption": captions[0] if captions else "",
    }
    if len(captions) > 1 or any(not row.attributes.items() <= stated.items() for row in rows):
        details["conflict"] = True
    return details
