"""Lists every finding's code, with advice on how to fix it."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from robomill.data.episode import Finding
from robomill.data.reader import SHARED

AGAIN = "Copy or download the file again."
EXPORT = "Export the episode again from its recording."
DROP = "add {code} to filter.drop."
HOW_TO_WATCH = " (`robomill check SOURCE --html FILE`)"
OF_EPISODES = {
    # Files
    "missing_file": "Restore the file, or download the dataset again.",
    "empty_file": AGAIN,
    "unreadable_file": "Check the file's permissions and its disk.",
    "lfs_pointer": "Run `git lfs pull`.",
    "outside_dataset": "Move what it names into the dataset, and correct the path.",
    "too_large": "Correct the metadata, or cut the recording into smaller ones.",
    "corrupt_table": AGAIN,
    "corrupt_metadata": "Correct the file, or download it again.",
    "corrupt_video": "Download the file again, or encode it anew from the recording.",
    "corrupt_image": AGAIN,
    "corrupt_array": "Download the file again, or write the array anew.",
    "corrupt_hdf5": AGAIN,
    "unwritten_array": "Record the episode again, or cut its arrays to the written rows.",
    "pixel_range": "Store the pictures as 8-bit values.",
    "depth_format": "State the stream's video.pix_fmt in meta/info.json.",
    "picture_size": "Encode the video again at one size.",
    "decoder": "Set dataset.decoder=av.",
    "reader_stall": AGAIN,
    "reader_crash": AGAIN,
    "reader_memory": AGAIN,
    "relocated": "Correct the metadata or the file's place. If it is another's file, " + DROP,
    "renumbered": "Correct episode_index in the rows. If they are another's, " + DROP,
    "unlisted": "Restore the episode table. If the episode is unfinished, " + DROP,
    # Rows
    "no_rows": "Restore the episode's rows, or take it out of the metadata.",
    "frame_index": EXPORT,
    "row_count": EXPORT,
    "missing_column": "Name another as dataset.action or dataset.state, or restore the column.",
    "missing_camera": "Choose others with dataset.cameras, or restore the camera's files.",
    "missing_image": EXPORT,
    "null_values": "Fill in the cells, or name another column as dataset.action or dataset.state.",
    "ragged_column": "Give each row of the column as many values.",
    "non_finite": "Mend the values, or name another column as dataset.action or dataset.state.",
    "calibration": "Correct the calibration, or train without rays.",
    "mixed_conventions": "Make it a source of its own.",
    "column_shape": "Correct the shape in the metadata.",
    "renamed_column": "If it is another column, name the right one in the metadata.",
    "success_flag": "Correct the column, to select by it.",
    "length": "Correct the metadata if the rows are whole, or else " + DROP,
    "metadata": "Correct the metadata, or " + DROP,
    "timestamps": "Check the recorder's clock. If frames were lost, " + DROP,
    "other_rate": "Read it as a source of its own, or " + DROP,
    "repeated_row": "Training does not count that row. If more than it may be missing, " + DROP,
    "trimmed_row": "If more than the last row may be amiss, " + DROP,
    # Pairing frames with rows
    "frame_count": EXPORT,
    "video_clock": "Encode the video again at a steady rate, with one frame for each row.",
    "video_display": "Convert the video.",
    "video_order": "Set dataset.video_order.",
    "video_overlap": "Correct the episodes' video files and times in the metadata.",
    "video_pairing": f"Compare the video with the rows{HOW_TO_WATCH}. If they are out of step, "
    + DROP,
    "resolution": "Correct the stated size if the intrinsics are for the pictures' own.",
    # Text
    "task_mismatch": "Correct the episode's task or the task table.",
    "task_text": "Correct the task table if that text is wrong.",
    "annotations": "Correct that annotation.",
    "two_subtasks": "Remove the scheme that is out of date.",
    "missing_text": "Write one, set captions.default, or " + DROP,
    # Content
    "black_video": "Choose other cameras with dataset.cameras; by default the episode is dropped.",
    "black_frames": "Check the camera, and if these frames matter, " + DROP,
    "frozen_video": "Export the video again, or choose other cameras with dataset.cameras.",
    "frozen_frames": f"Watch the video{HOW_TO_WATCH}, and if the camera stalled, " + DROP,
    "repeated_frames": "Record no faster than the camera runs, or " + DROP,
    "duplicate_camera": "Keep one of the two in dataset.cameras, or " + DROP,
    "duplicate_episode": "To keep only the first, " + DROP,
    "duplicate_video": "Check which episode the video belongs to. To keep the first, " + DROP,
    "duplicate_rows": "Check which episode the rows belong to. To keep the first, " + DROP,
    "duplicate_actions": "They stay on one side of the split. To keep the first, " + DROP,
    "jump": "Look for a glitch or lost rows there, and if so, " + DROP,
    "saturated_action": "Check the controller's limits and the action's scale, or " + DROP,
    "idle_start": "Set filter.trim_idle=true to leave out all but a few of them.",
    "idle_end": "Set filter.trim_idle=true to leave out all but a few of them.",
    "idle_episode": "Set filter.trim_idle=true, or " + DROP,
    "short_episode": "If the recording was broken off, " + DROP,
    "long_episode": "If the recorder was left running, " + DROP,
}
OF_SOURCES = {
    "cannot_open": "Check the path, or name the format.",
    "total": "Correct the totals, or look for lost episodes.",
    "absent_episodes": "Download the rest if they are wanted.",
    "lost_episodes": "Restore the metadata if they are wanted.",
    "broken_metadata": "Restore the file.",
    "modality": "Correct modality.json.",
    "action_offset": "Set dataset.action_offset if the actions are aligned otherwise.",
    "flip": "Set dataset.flip if the pictures in the report are upside down.",
    "channel_order": "Check the colours in the report.",
    "depth_unit": "Convert the depth to millimetres if it is not.",
    "no_instruction": "Set filter.where.annotated=true to leave them out.",
    "unread_files": "Copy or download them again.",
    "mixed_files": "Make each kind of file a source of its own.",
    "no_videos": "Download the MP4 files if pictures are wanted.",
    "base_action": "Add it to dataset.action if the base is to be driven.",
    "stray_files": "Add their episodes to the metadata, or move them out of the dataset.",
    "stray_rows": "Add their episode's end if they are wanted.",
    "absent_camera": "Download its files if it is wanted.",
    "absent_column": "Take it out of meta/info.json, or restore it in the data.",
    "undeclared_column": "Add it to the features in meta/info.json.",
    "depth": "Correct its entry in meta/info.json.",
    "unread_array": "Write it anew if it is wanted.",
    "mixed_rates": "Set dataset.fps to resample them, or choose one rate with dataset.episodes.",
    "derived_ids": "Number the files if the ids must stay as episodes are added.",
    "caption_column": "Title the column of captions `caption`.",
    "text_attribute": "Rename the column if it holds the captions.",
    "stray_captions": "Name each like its video.",
    "moved_videos": "Correct the paths in the table if these are other videos.",
    "two_captions": "Keep each video's caption in one place.",
}
# These detect a message that already gives specific advice, which replaces its code's.
VERBS = (
    "Add|Check|Choose|Copy|Correct|Cut|Delete|Download|Encode|Export|Extract|Give|Install|Keep|"
    "Make|Mend|Move|Name|Raise|Record|Remove|Rename|Restore|Run|Save|Set|State|Use|Write"
)
ADVICE = re.compile(rf"\. (?:{VERBS}) |\. (?:If|To) [^.]*, (?i:{VERBS}) |dataset\.\w+(?:=| picks)")
FILE_NAME = re.compile(r"\w\.(?:csv|h5|hdf5|jpe?g|jsonl?|mp4|npz|parquet|png|txt)\b", re.IGNORECASE)


def explained(
    finding: Finding, episode: int, files: Mapping[str, str], stream: str = SHARED
) -> Finding:
    """Adds the episode, the file of `stream` and the advice to a message that lacks them."""
    message = advised(finding).message
    if not _names_a_file(message, files.values()):
        message = in_file(files.get(stream, ""), message)
    if not re.search(rf"\b[Ee]pisode {episode}\b", finding.message):
        message = f"Episode {episode}: {message}"
    return replace(finding, message=message)


def advised(finding: Finding) -> Finding:
    """Appends the code's advice to a message that has none. A source's finding needs only this."""
    remedy = OF_EPISODES.get(finding.code) or OF_SOURCES.get(finding.code)
    if remedy is None or ADVICE.search(finding.message):
        return finding
    return replace(finding, message=f"{finding.message} {remedy.format(code=finding.code)}")


def in_file(file: str, message: str) -> str:
    """Prefixes the message with the file's name, except in a source that is a single file."""
    return f"{file}: {message}" if file.strip(".") else message


def _names_a_file(message: str, files: Iterable[str]) -> bool:
    """Returns whether the message names a file, or the folder of a zarr chunk or numbered image."""
    places = (place for file in files for place in (file, posixpath.dirname(file)))
    is_named = (place in message for place in places if "/" in place or "." in place.strip("."))
    return bool(FILE_NAME.search(message)) or any(is_named)
