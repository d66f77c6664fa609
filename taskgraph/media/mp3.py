"""MP3 files that do not state their length.

libsndfile reads only as many samples as it expects. It takes that number from a Xing header, which covers only the
first of several concatenated files, or else estimates it from the bit rate of the first frame.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

HEADER_BYTES = 4
LENGTH_TOLERANCE_SECONDS = 0.5  # More than the delay and padding that a decoder trims.
# The sync word and Layer III, with a valid bit rate; or an ID3v2 tag, whose pictures may hold false sync words.
_FRAME_OR_TAG = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef].|ID3[\x02-\x04]\x00.[\x00-\x7f]{4}", re.DOTALL)
_MPEG1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
# By the version bits: MPEG 1, 2 and 2.5.
_SAMPLE_RATES = {3: (44_100, 48_000, 32_000), 2: (22_050, 24_000, 16_000), 0: (11_025, 12_000, 8_000)}


class FrameHeader(NamedTuple):
    """What the header of a Layer III frame says about it."""

    sample_rate: int
    sample_count: int
    byte_count: int
    payload_offset: int  # Where a Xing header would start.


def repair_length(data: bytes, expected_seconds: float) -> bytes | None:
    """Return the MP3 `data` with a Xing header that counts all its frames.

    Return None if the decoder's `expected_seconds` are right, or if the file holds no frames of Layer III.
    """
    audio_frames = []
    has_length_header = False
    duration = 0.0
    for frame, header in _iter_frames(data):
        if frame[header.payload_offset :].startswith((b"Xing", b"Info")):
            has_length_header = True
        else:
            audio_frames.append(frame)
            duration += header.sample_count / header.sample_rate

    is_underestimated = duration > expected_seconds + LENGTH_TOLERANCE_SECONDS
    is_overestimated = not has_length_header and 0 < duration < expected_seconds - LENGTH_TOLERANCE_SECONDS
    if not (is_underestimated or is_overestimated or (not has_length_header and _is_variable_rate(audio_frames))):
        return None
    return _build_xing_frame(audio_frames[0], len(audio_frames)) + b"".join(audio_frames)


def _is_variable_rate(frames: list[bytes]) -> bool:
    return len({frame[2] >> 4 for frame in frames}) > 1


def _parse_header(data: bytes) -> FrameHeader | None:
    """Parse the frame header that `data` starts with. Return None if its sample rate is invalid.

    From the high bit, byte 1 has 3 bits of sync, the version (2), the layer (2) and "no checksum" (1). Byte 2 has the
    bit rate's index (4), the sample rate's index (2) and padding (1). Byte 3 starts with the channel mode (2).
    """
    version = data[1] >> 3 & 3
    rate_index = data[2] >> 2 & 3
    if rate_index == 3:
        return None
    is_mono = data[3] >> 6 == 3
    if version == 3:  # MPEG 1
        kilobits = _MPEG1_KILOBITS[data[2] >> 4]
        sample_count = 1152
        side_information_bytes = 17 if is_mono else 32
    else:
        kilobits = _MPEG2_KILOBITS[data[2] >> 4]
        sample_count = 576
        side_information_bytes = 9 if is_mono else 17
    sample_rate = _SAMPLE_RATES[version][rate_index]
    padding_bytes = data[2] >> 1 & 1
    byte_count = sample_count * kilobits * 1000 // (8 * sample_rate) + padding_bytes
    return FrameHeader(sample_rate, sample_count, byte_count, HEADER_BYTES + side_information_bytes)


def _iter_frames(data: bytes) -> Iterator[tuple[bytes, FrameHeader]]:
    """Yield each whole frame of `data`. After a tag or stray bytes, a frame counts only if another follows it."""
    offset = 0
    previous_end = -1
    while match := _FRAME_OR_TAG.search(data, offset):
        start = match.start()
        offset = start + 1
        if match[0].startswith(b"ID3"):
            size_bytes = match[0][-4:]  # big-endian, with seven bits in each byte
            tag_size = sum(byte << 7 * index for index, byte in enumerate(reversed(size_bytes)))
            offset = match.end() + tag_size
        elif header := _parse_header(match[0]):
            end = start + header.byte_count
            if end <= len(data) and (start == previous_end or data.startswith(match[0][:2], end)):
                yield data[start:end], header
                offset = end
                previous_end = end


def _build_xing_frame(first_frame: bytes, frame_count: int) -> bytes:
    """Build a frame in the format of `first_frame` that holds only `frame_count`."""
    no_checksum = first_frame[1] | 1
    highest_bit_rate = 0xE0 | first_frame[2] & 0x0C
    header_bytes = bytes([0xFF, no_checksum, highest_bit_rate, first_frame[3]])
    header = _parse_header(header_bytes)
    assert header
    xing_flags = 1  # only the frame count is present
    payload = b"Xing" + xing_flags.to_bytes(4) + frame_count.to_bytes(4)
    return (header_bytes.ljust(header.payload_offset, b"\0") + payload).ljust(header.byte_count, b"\0")
