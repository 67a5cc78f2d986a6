"""Small files of sound and video, and what their libraries decode from start to end."""

import io
from fractions import Fraction

import numpy as np


def signal(seconds, rate, channels=1, seed=0):
    """`[time, channels]`: a sweep in noise, with pauses that make a codec's bit rate vary."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    noise = np.random.default_rng(seed).normal(0, 0.05, (len(time), channels))
    sweep = 0.3 * np.sin(2 * np.pi * (200 + 60 * time + 90 * np.arange(channels)) * time)
    return ((sweep + noise) * (time % 2 < 1.4)).astype(np.float32)


def sound(samples, rate, format="WAV", subtype=None):
    import soundfile

    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def sound_by_ffmpeg(samples, rate, format, codec, muxing=None, **options):
    import av

    layout = "mono" if samples.shape[1] == 1 else "stereo"
    with av.open(file := io.BytesIO(), "w", format, options=muxing) as container:
        stream = container.add_stream(codec, rate, options, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def picture(number, shape=(32, 48)):
    """It moves smoothly, so that a codec chooses B-frames, and has no symmetry."""
    y, x = np.mgrid[: shape[0], : shape[1]]
    waves = 128 + 100 * np.sin((x + number) / 5), 5 * y + x, 128 + 100 * np.cos((y - number) / 7)
    return np.stack(waves, -1).astype(np.uint8)


def movie(times, format="mp4", codec="libx264", *, rate=24, turn=None, muxing=None, **options):
    """Frame `n` is `picture(n)`, and is shown at `times[n] / rate` seconds."""
    import av

    with av.open(file := io.BytesIO(), "w", format, options=muxing) as container:
        options = {"g": "12", "threads": "1", **options}
        stream = container.add_stream(codec, rate, options, width=48, height=32)
        if turn is not None:
            stream.set_display_rotation(*turn)
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(picture(number), "rgb24")
            frame.pts, frame.time_base = int(time), Fraction(1, rate)
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode())
    return file.getvalue()


def all_frames(data):
    """`[N, H, W, 3]`, as stored."""
    import av

    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].thread_count = 1
        frames = container.decode(video=0)
        return np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in frames])
