"""Lists a LeRobot dataset, and opens its episodes."""

from collections import defaultdict
from functools import cache, cached_property, lru_cache
from pathlib import Path

from robomill.config.base import plain
from robomill.errors import EpisodeError, SourceError, some
from robomill.sources.episode import Episode, Finding
from robomill.sources.lerobot import metadata
from robomill.sources.lerobot.episode import LeRobotEpisode
from robomill.sources.lerobot.language import ANNOTATION_COLUMNS
from robomill.sources.lerobot.metadata import Info, Record, whole
from robomill.sources.lerobot.spans import Claim, place_spans
from robomill.sources.lerobot.subtasks import SUBTASK_FILE, SUBTASK_INDEX, SubtaskTable
from robomill.sources.lerobot.tables import DataFile
from robomill.sources.reader import SHARED, Entry, Listing, Part, Reader
from robomill.sources.video import index_video


class LeRobotReader(Reader):
    name = "lerobot"
    version = 2

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        # Neighbouring episodes share files.
        self._data_file = lru_cache(2)(lambda name: DataFile(root / name))
        self._video_index = lru_cache(16)(lambda name: index_video(root / name))
        self._task_table = lru_cache(1)(lambda name: metadata.read_tasks(root / name))

    @staticmethod
    def recognises(root: Path) -> bool:
        return (root / "meta/info.json").exists()

    def listing(self) -> Listing:
        try:
            return self._list()
        except KeyError as error:
            raise SourceError(f"The metadata in {self.root / 'meta'} lacks {error}.") from None
        except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
            raise SourceError(f"The metadata in {self.root / 'meta'} is wrong: {error}.") from None

    def episode(self, entry: Entry) -> Episode:
        shared = entry.parts[SHARED]
        data_file, *task_file = shared.files
        tasks = self._task_table(*task_file) if task_file else dict(shared.details["tasks"])
        subtasks = None
        if planned := shared.details.get("subtasks"):
            subtasks = self._subtask_table
            if subtasks.identity(planned["last"]) != planned["identity"]:
                raise SourceError(
                    f"{self.root} changed after this job was planned: {SUBTASK_FILE}. "
                    "Run the same command again."
                )
        return LeRobotEpisode(entry, self._data_file(data_file), tasks, subtasks, self._video_index)

    @cached_property
    def _subtask_table(self) -> SubtaskTable:
        return SubtaskTable(self.root)

    def _list(self) -> Listing:
        info = metadata.read_info(self.root)
        episodes = metadata.read_episodes(self.root, info)
        cameras, findings = self._camera_parts(info, episodes)
        has_subtasks = (self.root / SUBTASK_FILE).exists()
        shared = self._shared_parts(info, episodes, has_subtasks)
        entries = {
            number: Entry(
                id=number,
                declared_length=None if record.get("length") is None else whole(record["length"]),
                parts={SHARED: shared[number]} | {name: cameras[name][number] for name in cameras},
            )
            for number, record in episodes.items()
        }
        return Listing(
            format=f"lerobot_{info.version}",
            fps=info.fps,
            cameras=list(cameras),
            video_cameras=[name for name in info.named("video") if name in cameras],
            columns=info.columns,
            entries=entries,
            findings=findings + self._count_findings(info, shared),
            annotated=has_subtasks or any(name in info.features for name in ANNOTATION_COLUMNS),
        )

    def _shared_parts(
        self, info: Info, episodes: dict[int, Record], has_subtasks: bool
    ) -> dict[int, Part]:
        """Each episode carries just its own tasks, so that a new task leaves the others as they
        were. Only one whose listed tasks are not in the table depends on the whole table."""
        table = metadata.task_file(info)
        indices_of: dict[str, list[int]] = defaultdict(list)
        for index, text in sorted(self._task_table(table).items()):
            indices_of[text].append(index)
        parts, subtasks_of = {}, cache(self._subtasks_of)
        for number, record in episodes.items():
            listed = record.get("tasks") or []
            listed = list(map(metadata.text_of, [listed] if isinstance(listed, str) else listed))
            data_file = info.file_of(record)
            if data_file is None:
                raise SourceError(f"{self.root / 'meta'} gives episode {number} no data file.")
            files = [data_file]
            details: Record = {"fps": info.fps, "listed_tasks": listed}
            if listed and all(text in indices_of for text in listed):
                details["tasks"] = [[index, text] for text in listed for index in indices_of[text]]
            else:
                files.append(table)
            if has_subtasks:
                details["subtasks"] = subtasks_of(data_file)
            parts[number] = Part(files=files, details=details)
        return parts

    def _subtasks_of(self, data_file: str) -> Record:
        """Identifies the subtask table as far as the file can point into it, so that a new
        subtask leaves the episodes as they were. The metadata does not list an episode's own."""
        try:
            last = self._data_file(data_file).highest(SUBTASK_INDEX)
        except EpisodeError:  # it is raised again when the episode is read
            last = None
        return {"last": last, "identity": self._subtask_table.identity(last)}

    def _camera_parts(
        self, info: Info, episodes: dict[int, Record]
    ) -> tuple[dict[str, dict[int, Part]], list[Finding]]:
        cameras: dict[str, dict[int, Part]] = {}
        findings = []
        for name in info.named("video", "image"):
            if info.is_depth(name):
                findings.append(Finding("depth", "warning", f"{name} is depth, which is not read."))
            elif name in info.named("image"):
                cameras[name] = dict.fromkeys(episodes, Part())
            else:
                parts = _video_parts(info, episodes, name)
                if any((self.root / f).is_file() for part in parts.values() for f in part.files):
                    cameras[name] = parts
                else:
                    message = f"meta/info.json declares the camera {name}, but it has no files."
                    findings.append(Finding("absent_camera", "warning", message))
        return cameras, findings

    def _count_findings(self, info: Info, shared: dict[int, Part]) -> list[Finding]:
        findings = []
        if info.total_episodes not in (None, len(shared)):
            message = f"meta/info.json counts {info.total_episodes} episodes, not {len(shared)}."
            findings.append(Finding("total", "warning", message))
        found = self.root.glob(metadata.file_pattern(info.data_path))
        top = info.data_path.partition("/")[0]
        names = {path.relative_to(self.root).as_posix() for path in found}
        stray = {name for name in names if name.startswith(top)}
        stray -= {part.files[0] for part in shared.values()}
        if stray:
            message = f"No listed episode uses {some(sorted(stray))}; these are not read."
            findings.append(Finding("stray_files", "warning", message))
        return findings


def _video_parts(info: Info, episodes: dict[int, Record], camera: str) -> dict[int, Part]:
    """An episode whose pointers are null gets no file."""
    claims = {}
    for number, record in episodes.items():
        start, stop = (record.get(f"videos/{camera}/{end}_timestamp") for end in ("from", "to"))
        seconds = None if start is None or stop is None else (float(start), float(stop))
        if file := info.file_of(record, camera):
            claims[number] = Claim(file, whole(record.get("length") or 0), seconds)
    spans = place_spans(claims, info.fps) if info.shares_files else {}
    return dict.fromkeys(episodes, Part()) | {
        number: Part(files=[claim.file], details=plain(spans.get(number, {})))
        for number, claim in claims.items()
    }
