"""The vibration features that the paper's networks receive for each frame of a window."""

import numpy as np

from pipelines.arrays import Floats, Windows

FRAMES_PER_WINDOW = 10
FEATURE_NAMES = ("aRMS (g)", "aPeak (g)", "vRMS (mm/s)", "Crest factor")
_MM_PER_S2_PER_G = 9806.65


def compute_paper_features(windows: Windows, rate_hz: float) -> Floats:
    """Return shape (windows, features, axes, frames) for `windows` of (windows, axes, samples).

    The input is acceleration in g. Each frame's mean, which is gravity, is removed first.
    """
    centered = _center_frames(windows)
    frame_length = centered.shape[-1]
    rms, peak = np.sqrt(np.vecdot(centered, centered) / frame_length), np.abs(centered).max(-1)
    frequencies_hz = np.fft.rfftfreq(frame_length, 1 / rate_hz)[1:]
    one_sided_weights = np.where(np.arange(1, frame_length // 2 + 1) == frame_length / 2, 1, 2)
    power = np.abs(np.fft.rfft(centered)[..., 1:]) ** 2
    velocity = (
        np.sqrt(power @ (one_sided_weights / (2 * np.pi * frequencies_hz) ** 2)) / frame_length
    )
    return np.stack([rms, peak, velocity * _MM_PER_S2_PER_G, peak / (rms + 1e-9)], 1)


def build_feature_sequences(
    windows: Windows, speed: Floats, rate_hz: float, directional_features: bool = False
) -> Windows:
    """Return the logarithms of the paper's features and `speed`: (windows, channels, frames).

    The paper's sensor has one axis. For three axes, `directional_features` adds each axis's mean
    (the gravity vector) and the correlation of each pair of axes.
    """
    features = compute_paper_features(windows, rate_hz)
    channels = [
        np.log(features + 1e-6).reshape(len(windows), -1, FRAMES_PER_WINDOW),
        np.repeat(speed[:, None, None], FRAMES_PER_WINDOW, 2),
    ]
    if directional_features:
        normalized = _center_frames(windows) / (features[:, 0, ..., None] + 1e-9)
        channels.append(windows.reshape(*normalized.shape).mean(-1))
        channels.append((normalized * np.roll(normalized, 1, 1)).mean(-1))
    return np.concatenate(channels, 1, dtype=np.float32)


def _center_frames(windows: Windows) -> Floats:
    """Return shape (windows, axes, frames, samples), with each frame's mean subtracted."""
    frames = windows.reshape(*windows.shape[:2], FRAMES_PER_WINDOW, -1)
    return np.asarray(frames - frames.mean(-1, keepdims=True))
