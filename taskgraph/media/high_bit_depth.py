"""Color images with 16 bits a sample, of which Pillow keeps only the high byte.

Pillow decodes such an image a second time with the opposite byte order, which yields the low byte.
"""

import re
import sys

import numpy as np
from PIL import Image, ImageOps
from PIL.ImageFile import ImageFile
from PIL.ImageFile import _Tile as Tile
from PIL.TiffImagePlugin import PLANAR_CONFIGURATION

from taskgraph.diagnostics import make_error

MAX_SAMPLE = 65_535
_SEPARATE_PLANES = 2  # TIFF's PlanarConfiguration for channels that are not interleaved
# A raw mode is Pillow's name for a file's byte layout. Its last letter is the byte order: big, little or native.
_DEEP_RAW_MODE = re.compile(r"(RGB[AX]?|[RGBA]|LA);16([BLN])")
_OPPOSITE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep_color(image: ImageFile) -> bool:
    """Return whether `image`, which must not be loaded yet, is a PNG, TIFF or PPM with 16-bit color or alpha."""
    if image.format not in ("PNG", "TIFF", "PPM") or image.mode not in ("RGB", "RGBA") or not image.tile:
        return False
    return bool(_DEEP_RAW_MODE.fullmatch(_get_raw_mode(_get_tiles(image)[0])))


def read_deep_color(image: ImageFile) -> np.ndarray:
    """Return the upright samples of the unloaded `image` as uint16, of shape (row, column, 3 or, with alpha, 4)."""
    tiles = _get_tiles(image)
    if tiles[0].codec_name == "libtiff" and image.getexif().get(PLANAR_CONFIGURATION) == _SEPARATE_PLANES:
        # libtiff's decoder ignores the raw mode for these.
        hint = "save it without compression, or with interleaved channels"
        raise make_error("has 16-bit colour in separate compressed planes", hint=hint)
    if _get_raw_mode(tiles[0]) == "LA;16B":
        # Pillow has no gray and alpha in the opposite byte order, so decode a pixel's four bytes as four channels.
        samples = _decode_tiles(image, [_set_raw_mode(tile, "RGBA") for tile in tiles]).view(">u2")
        return samples[..., [0, 0, 0, 1]].astype(np.uint16)

    swapped_tiles = []
    for tile in tiles:
        raw_mode = _get_raw_mode(tile)
        swapped_tiles.append(_set_raw_mode(tile, raw_mode[:-1] + _OPPOSITE_ORDER[raw_mode[-1]]))
    high_bytes = _decode_tiles(image, tiles)
    low_bytes = _decode_tiles(image, swapped_tiles)
    return high_bytes.astype(np.uint16) << 8 | low_bytes


def _decode_tiles(image: ImageFile, tiles: list[Tile]) -> np.ndarray:
    """Open the file of `image` again, and decode it as `tiles` say."""
    with Image.open(image.filename, formats=[str(image.format)]) as reopened:
        reopened.tile = tiles
        return np.array(ImageOps.exif_transpose(reopened))


def _get_tiles(image: ImageFile) -> list[Tile]:
    """Return Pillow's decoding instructions for `image`. A PPM of 16 bits gets a decoder that does not rescale."""
    tile = image.tile[0]
    if tile.codec_name == "ppm" and tile.args == ("RGB", MAX_SAMPLE):
        return [tile._replace(codec_name="raw", args="RGB;16B")]
    return list(image.tile)


def _get_raw_mode(tile: Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _set_raw_mode(tile: Tile, raw_mode: str) -> Tile:
    return tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
