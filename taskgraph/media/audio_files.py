"""Decodes any audio file to one channel, at the sample rate that a model needs."""

import hashlib
import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from taskgraph.diagnostics import make_error
from taskgraph.media.mp3 import repair_length
from taskgraph.tables.media_paths import MediaFile

MAX_HOURS = 4
MAX_SAMPLE_RATE = 768_000
READ_FRAMES = 1 << 18  # frames that `check_audio` holds in memory at a time
# libsndfile reads a truncated WAV or AIFF file without an error, and only logs the declared and actual sizes.
_TRUNCATION_LOG = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
MAX_DECLARED_RATIO = 1.01  # a file is truncated if it declares more than this many times its actual size
UNKNOWN_LENGTH = 0x7F00_0000  # bytes; programs that write to a pipe declare about 2 or 4 GB
_DAMAGED_HINT = "copy it again, or leave its cell blank"
# At this correlation, the mean of two equally loud channels has half the power that it has if they are unrelated.
INVERTED_CORRELATION = -0.5
MIN_REFERENCE_POWER = 0.25  # As a fraction of the loudest channel's. A quieter channel may hold only noise.


class SoundRepairs(NamedTuple):
    """How the decoding of a recording differs from the plain mean of what libsndfile reads."""

    inverted_channels: tuple[int, ...] = ()
    has_wrong_length: bool = False


@dataclass(frozen=True)
class AudioFile(MediaFile):
    """A recording whose digest covers its `repairs` too, since they decide its samples."""

    original: MediaFile
    repairs: SoundRepairs

    @classmethod
    def from_file(cls, file: MediaFile, repairs: SoundRepairs) -> Self:
        """Combine `file` with the `repairs` that `check_audio` returned for it."""
        digest = file.digest
        if any(repairs):
            digest = hashlib.sha256(digest + repr(tuple(repairs)).encode()).digest()
        return cls(file.path, digest, file, repairs)


def check_audio(path: Path) -> SoundRepairs:
    """Decode all of the file `path`, and return the repairs that it needs.

    The message of an error is worded to follow the file's name.
    """
    with _open_sound(path) as file:
        if file.samplerate > MAX_SAMPLE_RATE:
            raise make_error(
                f"has {file.samplerate:,} samples a second; the limit is {MAX_SAMPLE_RATE:,}", hint="resample it"
            )
        hours = file.frames / file.samplerate / 3600
        if hours > MAX_HOURS:
            message = f"says that it lasts {hours:,.1f} hours; the limit is {MAX_HOURS}"
            raise make_error(message, hint="cut it into parts, with a row for each; if it is shorter, save it again")
        if sizes := _TRUNCATION_LOG.search(file.extra_info):
            declared_bytes, actual_bytes = map(int, sizes.groups())
            if MAX_DECLARED_RATIO * actual_bytes < declared_bytes < UNKNOWN_LENGTH:
                raise make_error(
                    f"is cut off after {actual_bytes / declared_bytes:.0%} of its length", hint=_DAMAGED_HINT
                )
        frame_count = 0
        sums = np.zeros(file.channels)
        products = np.zeros((file.channels, file.channels))
        while len(block := file.read(READ_FRAMES, "float32", always_2d=True)):
            frame_count += len(block)
            if not np.isfinite(block).all():
                raise make_error("has samples that are not numbers", hint=_DAMAGED_HINT)
            if file.channels > 1:
                samples = block.astype(np.float64)
                sums += np.einsum("ij->j", samples)
                products += samples.T @ samples
        has_wrong_length = isinstance(file.name, io.BytesIO)  # `_open_sound` has opened a repaired copy
    if not frame_count:
        raise make_error("holds no sound", hint="leave the cell blank where there is no recording")
    covariance = products - np.outer(sums, sums) / frame_count  # times `frame_count`; only its ratios are used
    return SoundRepairs(_find_inverted_channels(covariance), has_wrong_length)


def _find_inverted_channels(covariance: np.ndarray) -> tuple[int, ...]:
    """Return the channels that would cancel the first loud one, given the (channel, channel) `covariance`."""
    powers = covariance.diagonal().clip(min=0)
    reference = np.argmax(powers >= MIN_REFERENCE_POWER * powers.max())
    is_inverted = covariance[reference] < INVERTED_CORRELATION * np.sqrt(powers[reference] * powers)
    return tuple(np.flatnonzero(is_inverted & (powers > 0)).tolist())


def read_windows(
    file: AudioFile, sample_rate: int, window_samples: int, equal_lengths: bool = True
) -> Iterator[np.ndarray]:
    """Yield all of `file` at `sample_rate`, in windows of at most `window_samples` samples.

    With `equal_lengths`, the last window is about as long as the others.
    """
    from scipy.signal import resample_poly

    file.original.check_unchanged()
    with _open_sound(file.path) as sound:
        window_frames = max(1, window_samples * sound.samplerate // sample_rate)
        if equal_lengths:
            window_count = math.ceil(sound.frames / window_frames)
            window_frames = math.ceil(sound.frames / window_count)
        while len(block := sound.read(window_frames, "float32", always_2d=True)):
            block[:, list(file.repairs.inverted_channels)] *= -1
            yield resample_poly(block.mean(1), sample_rate, sound.samplerate)[:window_samples]


@contextmanager
def _open_sound(path: Path) -> Iterator[Any]:
    """Open `path` as a `SoundFile`. An MP3 that misstates its length is opened from a repaired copy in memory."""
    import soundfile

    try:
        with soundfile.SoundFile(path) as file:
            is_mp3 = file.format == "MP3" and file.subtype == "MPEG_LAYER_III"
            repaired = repair_length(path.read_bytes(), file.frames / file.samplerate) if is_mp3 else None
            with soundfile.SoundFile(io.BytesIO(repaired)) if repaired else nullcontext(file) as sound:
                yield sound
    except (soundfile.LibsndfileError, TypeError) as error:  # a TypeError asks for the layout of a .raw file
        reason = getattr(error, "error_string", "it has no header").rstrip(".")
        raise make_error(f"cannot be read: {reason}", hint="if it plays, save it as WAV or FLAC") from None
