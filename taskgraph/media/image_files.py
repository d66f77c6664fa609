"""Decodes any image file to upright 8-bit RGB. A "deep" image is one with more than 8 bits a sample."""

import hashlib
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile as PillowFile

from taskgraph.diagnostics import SpecError, make_error
from taskgraph.media.high_bit_depth import MAX_SAMPLE, is_deep_color, read_deep_color
from taskgraph.tables.media_paths import MediaFile

# A run predicts with the version that it saved. Version 1 kept only the high byte of 16-bit color, and did not
# compare its preprocessing with the model's own.
IMAGE_VERSION = 2
MAX_PIXELS = 120_000_000
MAX_ASPECT_RATIO = 100  # a model's preprocessing enlarges the shorter side, whatever that makes of the longer
FORMATS = "JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "AVIF", "JPEG2000", "PPM"  # not EPS, which is a program
DEEP_MODES = "I", "F"  # prefixes of Pillow's modes for gray with more than 8 bits, such as I;16
MIN_BIT_SCALED_MAXIMUM = 64  # floats that reach this are taken to be integer samples, such as 0 to 255
MIN_UNIT_SCALED_MAXIMUM = 0.25  # floats whose maximum is between this and 1 are taken to range from 0 to 1
DRAFT_MARGIN = 2  # a JPEG is decoded at no less than this many times the requested size


class PixelRange(NamedTuple):
    """The minimum and maximum of a deep image."""

    low: float
    high: float
    is_integer: bool


class ImageInfo(NamedTuple):
    """What `check_image` learns about an image."""

    side: int  # the shorter one, in pixels
    pixel_range: PixelRange | None  # None unless it is deep


@dataclass(frozen=True)
class ImageFile(MediaFile):
    """An image. The digest of a deep one covers its `value_range` too, since that decides its pixels."""

    original: MediaFile = field(compare=False)
    side: int
    value_range: tuple[float, float] | None  # the values that stand for black and white, in a deep image

    @classmethod
    def from_file(cls, file: MediaFile, info: ImageInfo, common_range: Sequence[float] | None) -> Self:
        """Combine `file` with its `info`. A deep image is scaled from `common_range`, which is its column's."""
        image = cls(file.path, file.digest, file, info.side, None)
        if not info.pixel_range:
            return image
        # A run that had no deep images has no range, and one new image must not depend on the others.
        common_range = common_range or find_common_range([info.pixel_range])
        assert common_range
        value_range = float(common_range[0]), float(common_range[1])
        digest = hashlib.sha256(file.digest + repr(value_range).encode()).digest()
        return replace(image, digest=digest, value_range=value_range)

    def read(self, side: int) -> Image.Image:
        """Decode the image. A large JPEG may be decoded at a reduced size, but still well above `side` pixels."""
        self.original.check_unchanged()
        with _open_image(self.path) as image:
            if self.value_range and is_deep_color(image):
                return _convert_to_rgb(_scale_deep_color(read_deep_color(image), self.value_range), None)
            image.draft(None, (side * DRAFT_MARGIN,) * 2)
            return _convert_to_rgb(ImageOps.exif_transpose(image), self.value_range)


def check_image(path: Path, trained_range: Sequence[float] | None, reads_deep_color: bool) -> ImageInfo:
    """Decode the file `path`, and return its size and, if it has more than 8 bits, its minimum and maximum.

    Its values must fit any `trained_range`. Without `reads_deep_color`, 16-bit color counts as its high byte.
    The message of an error is worded to follow the file's name.
    """
    with _open_image(path) as image:
        size = image.size
        width, height = size
        if width * height > MAX_PIXELS:
            raise _make_size_error()
        if max(size) > MAX_ASPECT_RATIO * min(size):
            message = f"is {width:,} by {height:,} pixels; the limit is {MAX_ASPECT_RATIO} times as long as wide"
            raise make_error(message, hint="cut it into parts, with a row for each")
        # A phone adds a depth map or a second view to a JPEG, and a scanner a smaller preview to a TIFF.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            image.seek(1)
            if image.size == size:
                raise make_error("holds a stack of images", hint="save the one that you mean, or their projection")
            image.seek(0)
        image.draft(None, (1, 1))  # decode a JPEG at its smallest scale, which still reads the whole file
        if reads_deep_color and is_deep_color(image):
            values = read_deep_color(image)[..., :3]
        elif image.mode.startswith(DEEP_MODES):
            values = np.asarray(ImageOps.exif_transpose(image))
        else:
            # The result is discarded: this only checks that the image can be decoded and converted.
            _convert_to_rgb(ImageOps.exif_transpose(image).crop((0, 0, 1, 1)), None)
            return ImageInfo(min(size), None)
    values = values[np.isfinite(values)]
    if not values.size:
        raise make_error("has no pixel that is a number", hint="leave the cell blank where there is no image")
    if trained_range and values.mean() > trained_range[1]:
        message = f"has values up to {values.max():,.6g}, and white was {trained_range[1]:,.6g} in training"
        raise make_error(message, hint="save it on the scale of the training images")
    return ImageInfo(min(size), PixelRange(float(values.min()), float(values.max()), values.dtype.kind != "f"))


def get_typical_size(images: Iterable[ImageFile]) -> int:
    """Return the median of the shorter sides of `images`."""
    return int(np.median([image.side for image in images]))


def find_common_range(pixel_ranges: Sequence[PixelRange]) -> list[float] | None:
    """Return one black and white value for all `pixel_ranges`, so that a dark image stays darker than a bright one.

    Cameras put 10, 12 or 14 bits into a file of 16, whose full range would leave all their images nearly black.
    """
    if not pixel_ranges:
        return None
    low = min(0, *(pixel_range.low for pixel_range in pixel_ranges))
    high = max(pixel_range.high for pixel_range in pixel_ranges)
    if high < MIN_BIT_SCALED_MAXIMUM and not all(pixel_range.is_integer for pixel_range in pixel_ranges):
        # Floats with any other maximum have some physical unit.
        is_unit_interval = MIN_UNIT_SCALED_MAXIMUM < high <= 1 or high <= low
        return [low, 1 if is_unit_interval else high]
    bit_count = max(8, 2 * math.ceil(math.log2(max(high, 0) + 1) / 2))  # the smallest even depth that holds `high`
    return [low, 2**bit_count - 1]


@contextmanager
def _open_image(path: Path) -> Iterator[PillowFile]:
    """Open `path` with Pillow, and turn any error in opening or decoding it into a `SpecError`."""
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd metadata, and about sizes below MAX_PIXELS
            with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
                yield image
    except SpecError, MemoryError:
        raise
    except Image.DecompressionBombError:
        raise _make_size_error() from None
    except UnidentifiedImageError:
        raise make_error("is no image that can be read", hint="save it as JPEG, PNG or TIFF, grey or RGB") from None
    except Exception as error:  # Pillow's decoders share no error type
        raise make_error(f"is damaged: {error}", hint="copy it again, or leave its cell blank") from None


def _make_size_error() -> SpecError:
    return make_error(f"has more than the limit of {MAX_PIXELS:,} pixels", hint="save it smaller, or cut it into parts")


def _scale_to_bytes(samples: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """Map `samples` from `value_range` to 0-255."""
    black, white = value_range
    fractions = (samples.astype(np.float32) - black) / (white - black)
    return np.nan_to_num(fractions.clip(0, 1) * 255).round().astype(np.uint8)


def _scale_deep_color(samples: np.ndarray, value_range: tuple[float, float]) -> Image.Image:
    """Map the colors of `samples`, of shape (row, column, channel), from `value_range` to 8 bits."""
    alpha = samples[..., 3:]
    # A camera's 12 bits may come with an alpha of 12 bits or of 16.
    opaque = value_range[1] if alpha.max(initial=0) <= value_range[1] else MAX_SAMPLE
    channels = [_scale_to_bytes(samples[..., :3], value_range), _scale_to_bytes(alpha, (0, opaque))]
    return Image.fromarray(np.dstack(channels))


def _convert_to_rgb(image: Image.Image, value_range: tuple[float, float] | None) -> Image.Image:
    """Convert `image` to 8-bit RGB, scaling it from `value_range` if it is deep."""
    if value_range:
        image = Image.fromarray(_scale_to_bytes(np.asarray(image), value_range))
    if image.has_transparency_data:  # on white, as viewers show it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
