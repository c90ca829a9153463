"""Videos as different encoders, muxers and editors leave them."""

from fractions import Fraction

import av

FRAMES = 70
OPEN_GOP = "open-gop=1:keyint=12:min-keyint=12:bframes=3:b-adapt=0:scenecut=0"
KINDS = {
    "open GOP": {"options": {"x264-params": OPEN_GOP}},
    "intra refresh": {"options": {"x264-params": "intra-refresh=1:keyint=12:scenecut=0:bframes=0"}},
    "no edit list": {"options": {"g": "2"}, "muxing": {"use_editlist": "0"}},
    "fragments": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "hours in": {"stamps": range(300_000, 300_000 + FRAMES)},
    "late start": {"stamps": range(7, 7 + FRAMES)},
    "mpeg4": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "hevc": {"codec": "libx265", "options": {"x265-params": "log-level=none:keyint=12"}},
    "vp9": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}},
}


def copy_packets(sources, path, *, hidden=0, rotation=0, muxing=None):
    """Joins videos with no decoding. An edit list hides the first `hidden` frames, as when
    `ffmpeg -ss ... -c copy` cuts between keyframes."""
    with av.open(str(path), "w", options=muxing) as output:
        copy, frames = None, -hidden
        for source in sources:
            with av.open(str(source)) as container:
                stream = container.streams.video[0]
                copy = copy or output.add_stream_from_template(stream, opaque=True)
                if rotation:
                    copy.set_display_rotation(rotation)
                shift = int(Fraction(frames) / stream.average_rate / stream.time_base)
                for packet in container.demux(stream):
                    if packet.size:
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream, frames = copy, frames + 1
                        output.mux(packet)


def write_sized(path, pictures, options=None, *, codec="libx264", rate=10):
    """At the pictures' own size."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options or {})
        stream.height, stream.width = pictures[0].shape[:2]
        for pixels in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def packets_of(path):
    """Each frame's place and size in the file, in the order in which they are shown."""
    with av.open(str(path)) as container:
        found = [(p.pts, p.pos, p.size) for p in container.demux(video=0) if p.size]
    return [(place, size) for _, place, size in sorted(found)]
