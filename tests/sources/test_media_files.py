import struct
import zlib

import numpy as np
import pytest
import soundfile
from PIL import Image, TiffImagePlugin

from taskgraph.diagnostics import SpecError
from taskgraph.media.audio_files import read_windows

NOISE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)


def read_pixels(build_blocks, *names, saved=None):
    (block,) = build_blocks('image("f")', saved, f=names)
    return [item and np.asarray(item.read(64)) for item in block.values]


def test_images_become_upright_rgb(build_blocks, tmp_path):
    gray = NOISE[..., 0]
    exif = Image.Exif()
    exif[0x0112] = 6  # shown a quarter turn clockwise
    Image.fromarray(gray).save(tmp_path / "grey.png")
    Image.fromarray(np.dstack([NOISE, np.where(gray < 128, 0, 255).astype(np.uint8)])).save(tmp_path / "alpha.png")
    Image.fromarray(NOISE).convert("CMYK").save(tmp_path / "print.tif")
    for name in "turned.png", "turned.tif":
        Image.fromarray(NOISE).save(tmp_path / name, exif=exif)
    Image.fromarray(NOISE).save(tmp_path / "turned.jpg", exif=exif, quality=100, subsampling=0)
    expected = {
        "grey.png": np.dstack([gray] * 3),
        "alpha.png": np.where(gray[..., None] < 128, 255, NOISE),
        "print.tif": NOISE,
        **{f"turned.{suffix}": np.rot90(NOISE, -1) for suffix in ("png", "tif", "jpg")},
    }
    *images, blank = read_pixels(build_blocks, *expected, None)
    assert blank is None
    for image, (name, expected_pixels) in zip(images, expected.items(), strict=True):
        np.testing.assert_allclose(
            image.astype(int), expected_pixels, atol=4 if name.endswith("jpg") else 0, err_msg=name
        )


def test_deep_images_share_saved_range(build_blocks, tmp_path):
    for name, value in {"dark.png": 819, "bright.tif": 4095, "other.png": 40_000}.items():
        Image.fromarray(np.full((8, 8), value, np.uint16)).save(tmp_path / name)
    assert [image.mean() for image in read_pixels(build_blocks, "dark.png", "bright.tif")] == [51, 255]
    settings = build_blocks('image("f")', f=["dark.png", "bright.tif"])[0].settings
    assert read_pixels(build_blocks, "dark.png", saved=settings)[0].mean() == 51
    with pytest.raises(SpecError, match="white was 4,095 in training"):
        read_pixels(build_blocks, "other.png", saved=settings)


@pytest.mark.parametrize(
    ("source", "name", "problem"),
    [
        ("image", "gone.png", "there is no image file"),
        ("image", "cut.jpg", "is damaged"),
        ("image", "cut.png", "is damaged"),
        ("image", "words.png", "is no image"),
        ("image", "stack.tif", "holds a stack"),
        ("image", "strip.png", "the limit is 100 times"),
        ("image", "huge.png", "the limit of 120,000,000 pixels"),
        ("audio", "gone.wav", "there is no audio file"),
        ("audio", "words.png", "cannot be read"),
        ("audio", "cut.wav", "is cut off after 50%"),
        ("audio", "cut.flac", "cannot be read"),
        ("audio", "empty.wav", "holds no sound"),
        ("audio", "nan.wav", "not numbers"),
    ],
)
def test_bad_file_names_its_row(build_blocks, tmp_path, source, name, problem):
    image = Image.fromarray(NOISE)
    sound = NOISE.ravel() / 256
    path = tmp_path / name
    image.save(tmp_path / "image", "PNG")
    soundfile.write(tmp_path / "audio", sound, 16_000, format="WAV")
    writers = {
        "cut": lambda: image.save(path) if source == "image" else soundfile.write(path, sound, 16_000),
        "words": lambda: path.write_text("not found"),
        "stack": lambda: image.save(path, save_all=True, append_images=[image]),
        "strip": lambda: Image.new("L", (1000, 2)).save(path),
        "huge": lambda: Image.new("1", (11_000, 11_000)).save(path),
        "empty": lambda: soundfile.write(path, [], 16_000),
        "nan": lambda: soundfile.write(path, [0, np.nan], 16_000, "FLOAT"),
        "gone": lambda: None,
    }
    writers[path.stem]()
    if path.stem == "cut":
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(SpecError, match=problem) as exc_info:
        build_blocks(f'{source}("f")', f=[source, name])
    assert f'"{name}" (line 3 of t.csv)' in str(exc_info.value)


def test_recording_splits_into_equal_windows(build_blocks, tmp_path):
    def make_tone(rate):
        return 0.3 * np.sin(2 * np.pi * 220 * np.arange(rate * 3 // 2) / rate)

    soundfile.write(tmp_path / "a.flac", np.column_stack([2 * make_tone(48_000), 0 * make_tone(48_000)]), 48_000)
    (file,) = build_blocks('audio("f")', f=["a.flac"])[0].values
    windows = list(read_windows(file, 16_000, 16_000))
    np.testing.assert_allclose(np.stack(windows)[:, 20:-20], make_tone(16_000).reshape(2, -1)[:, 20:-20], atol=1e-3)


def write_deep_png(path, samples):
    def build_chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = build_chunk(b"IHDR", header) + build_chunk(b"IDAT", rows) + build_chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def write_deep_tiff(path, samples, byte_order="<", compressed=False, planar=False):
    height, width, _ = samples.shape
    planes = samples.transpose(2, 0, 1) if planar else [samples]
    strips = [plane.astype(f"{byte_order}u2").tobytes() for plane in planes]
    strips = [zlib.compress(strip) for strip in strips] if compressed else strips
    sizes = [len(strip) for strip in strips]
    directory = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II" if byte_order == "<" else b"MM")
    directory.update({256: width, 257: height, 258: (16, 16, 16), 259: 8 if compressed else 1, 262: 2, 277: 3})
    directory.update({278: height, 279: tuple(sizes), 284: 2 if planar else 1})
    with path.open("wb") as file:
        file.write(directory.prefix + struct.pack(f"{byte_order}HI", 42, 8))
        # Pillow adds the end of the directory to each strip's offset.
        directory[273] = tuple(sum(sizes[:index]) for index in range(len(strips)))
        file.write(directory.tobytes(8) + b"".join(strips))


TWELVE_BITS = np.round(NOISE * (4095 / 255)).astype(np.uint16)


def test_deep_color_keeps_precision(build_blocks, tmp_path):
    opaque = np.full(NOISE.shape[:2], 65_535)
    write_deep_png(tmp_path / "rgb.png", TWELVE_BITS)
    write_deep_png(tmp_path / "rgba.png", np.dstack([TWELVE_BITS, opaque]))
    write_deep_png(tmp_path / "rgba12.png", np.dstack([TWELVE_BITS, opaque >> 4]))
    write_deep_tiff(tmp_path / "little.tif", TWELVE_BITS)
    write_deep_tiff(tmp_path / "big.tif", TWELVE_BITS, ">")
    write_deep_tiff(tmp_path / "deflate.tif", TWELVE_BITS, ">", compressed=True)
    write_deep_tiff(tmp_path / "planar.tif", TWELVE_BITS, planar=True)
    (tmp_path / "raw.ppm").write_bytes(b"P6 60 40 65535\n" + TWELVE_BITS.astype(">u2").tobytes())
    names = [path.name for path in tmp_path.iterdir()]
    for name, actual in zip(names, read_pixels(build_blocks, *names), strict=True):
        np.testing.assert_array_equal(actual, NOISE, err_msg=name)

    write_deep_png(tmp_path / "grey.png", np.dstack([TWELVE_BITS[..., 0], opaque]))
    np.testing.assert_array_equal(read_pixels(build_blocks, "grey.png")[0], NOISE[..., [0, 0, 0]])
    write_deep_tiff(tmp_path / "planes.tif", TWELVE_BITS, compressed=True, planar=True)
    with pytest.raises(SpecError, match="separate compressed planes"):
        read_pixels(build_blocks, "planes.tif")


def test_saved_run_keeps_high_byte(build_blocks, tmp_path):
    write_deep_png(tmp_path / "a.png", TWELVE_BITS)
    saved = {"medium": "image", "range": None}
    np.testing.assert_array_equal(read_pixels(build_blocks, "a.png", saved=saved)[0], TWELVE_BITS >> 8)
    old_file, new_file = (build_blocks('image("f")', settings, f=["a.png"])[0].values[0] for settings in (saved, None))
    assert old_file.digest != new_file.digest


def test_unsaved_range_is_batch_invariant(build_blocks, tmp_path):
    for name, value in {"dark.png": 4095, "bright.png": 60_000}.items():
        Image.fromarray(np.full((8, 8), value, np.uint16)).save(tmp_path / name)
    assert read_pixels(build_blocks, "dark.png", "bright.png", saved={"range": None})[0].mean() == 255


def read_samples(build_blocks, name, rate=16_000):
    (file,) = build_blocks('audio("f")', f=[name])[0].values
    return np.concatenate(list(read_windows(file, rate, rate))), file


@pytest.mark.parametrize(
    ("gains", "expected_gain"), [([1, -1], 1), ([1, -0.5], 0.75), ([0, 1, -1, 1], 0.75), ([1, 0.5], 0.75)]
)
def test_inverted_channels_add_up(build_blocks, tmp_path, gains, expected_gain):
    mono = np.random.default_rng(0).uniform(-0.5, 0.5, 8000)
    soundfile.write(tmp_path / "a.wav", np.outer(mono, gains), 16_000, "FLOAT")
    samples, file = read_samples(build_blocks, "a.wav")
    np.testing.assert_allclose(samples, expected_gain * mono, atol=1e-6)
    assert (file.digest != file.original.digest) == (min(gains) < 0)  # The key of its cached embedding.


@pytest.mark.parametrize(("rate", "channel_count"), [(16_000, 1), (44_100, 2), (8000, 1)])
@pytest.mark.parametrize("change", ["none", "no header", "concatenated"])
def test_mp3_is_read_whole(build_blocks, tmp_path, rate, channel_count, change):
    """Noise takes a high bit rate, and the silence after it a low one."""
    signal = np.zeros((4 * rate, channel_count))
    signal[: rate // 2] = np.random.default_rng(0).uniform(-0.5, 0.5, (rate // 2, channel_count))
    signal[-rate // 4 :] = 0.5 * np.sin(np.arange(-(-rate // 4)) / 5)[:, None]
    soundfile.write(tmp_path / "a.mp3", signal, rate, bitrate_mode="VARIABLE", compression_level=0)
    content = (tmp_path / "a.mp3").read_bytes()
    if change == "no header":
        content = content[content.index(content[:2], content.index(b"LAME") + 36) :]
    tag = b"ID3\x03\x00\x00\x00\x00\x01\x00" + bytes(128)
    copy_count = 2 if change == "concatenated" else 1
    (tmp_path / "b.mp3").write_bytes((tag + content) * copy_count)

    samples, file = read_samples(build_blocks, "b.mp3", rate)
    assert len(samples) / rate == pytest.approx(4 * copy_count, rel=0.06)
    assert np.abs(samples[-rate // 2 :]).max() > 0.4
    assert (file.digest == file.original.digest) == (change == "none")
