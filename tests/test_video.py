"""Seeking, in videos as different encoders and muxers leave them."""

import numpy as np
import pytest
from support import datasets
from support.videos import FRAMES, KINDS

from robomill.config.data import FrameSize
from robomill.errors import EpisodeError
from robomill.sources.video import index_video
from robomill.transforms.footage import sized_pictures

OWN_SIZE = FrameSize(height=datasets.SIDE, width=datasets.SIDE)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_seek_to_any_frame_gives_what_a_plain_decode_does(tmp_path, kind):
    datasets.write_video(tmp_path / "a.mp4", datasets.pictures_of(1, FRAMES), fps=30, **kind)
    video, _ = index_video(tmp_path / "a.mp4")
    plain = np.array(list(video.read(range(FRAMES))))
    assert datasets.numbers_in(plain) == [(1, frame) for frame in range(FRAMES)]
    for frame in range(FRAMES):
        wanted = [frame, *range(frame + 1, FRAMES, 20)]
        assert np.array_equal(list(video.read(wanted)), plain[wanted]), frame
        assert np.array_equal(list(sized_pictures(video, wanted, OWN_SIZE)), plain[wanted]), frame


def test_a_video_with_no_true_times_is_refused(tmp_path):
    datasets.write_video(tmp_path / "a.avi", datasets.pictures_of(1, 20))
    with pytest.raises(EpisodeError, match="no times for B-frames"):
        index_video(tmp_path / "a.avi")


def test_a_tag_in_another_encoding_does_no_harm(tmp_path):
    path = tmp_path / "a.mp4"
    datasets.write_video(path, datasets.pictures_of(1, 4))
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe0vf"))
    assert len(index_video(path)[1]) == 4


def test_the_same_frames_make_the_same_fixture(tmp_path):
    path, contents = tmp_path / "video.mp4", set()
    for _ in range(40):
        datasets.write_video(path, datasets.pictures_of(2, 12))
        contents.add(path.read_bytes())
    assert len(contents) == 1
