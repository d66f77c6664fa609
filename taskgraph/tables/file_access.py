"""Finds files, decompresses them, and converts their bytes to UTF-8."""

import glob
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, cast

from taskgraph.diagnostics import Span, find_closest_name, format_list, make_error, suggest_name
from taskgraph.tables.raw_table import ReadContext
from taskgraph.tables.size_limits import check_compression_ratio, check_decompressed_size

MIN_READ_BYTES = 1 << 24  # read at once, between checks of the decompressed size
_COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
_TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_ZIP_ENCRYPTED_FLAG = 1
# What spreadsheets and editors write. A few accents cannot tell Windows-1252 from 1250, or from the rarer code pages.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "koi8-r"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)


def split_archive_path(path: Path) -> tuple[Path, str | None]:
    """Split `path` into a file and the member inside it, if any, as in `corpus.zip/dev.csv` or `book.xlsx/Test`."""
    container = next(filter(os.path.isfile, path.parents), None)
    return (container, path.relative_to(container).as_posix()) if container else (path, None)


def is_archive(path: Path) -> bool:
    """Return whether `path` has the extension of a ZIP or tar archive."""
    return path.name.lower().endswith((".zip", *_TAR_SUFFIXES))


def match_files(pattern: Path) -> list[Path]:
    """Return the files that match `pattern`, in which only `*` is a wildcard, sorted by path.

    The extension matches in any letter case. The rest does not, or `P*.csv` would take `participants.csv` too.
    """
    extension = "".join(re.findall(r"(?:\.[A-Za-z0-9]+\*?){1,2}$", pattern.name))
    prefix = glob.escape(str(pattern).removesuffix(extension)).replace("[*]", "*")
    any_case = "".join(f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in extension)
    paths = map(Path, sorted(glob.glob(prefix + any_case, recursive=True)))
    return [path for path in paths if path.is_file() and not path.name.startswith("~$")]  # Excel's lock files


def find_files(path: Path, span: Span | None) -> list[Path]:
    """Return the file `path`, or the files that it matches as a pattern. Raise if there is none."""
    if path.is_file():
        return [path]
    if "*" in str(path):
        if files := match_files(path):
            return files
        raise make_error(f"no file matches {path}", span, "paths are relative to the spec, and only `*` is a wildcard")
    if path.is_dir():
        raise make_error(f"{path} is a directory", span, f'name its files with a pattern, such as "{path.name}/*.csv"')
    hint = "paths are relative to the spec"
    if path.parent.is_dir():
        sibling_names = os.listdir(path.parent)
        if find_closest_name(path.name, sibling_names):
            hint += f"; {suggest_name(path.name, sibling_names)}"
    raise make_error(f"there is no file {path}", span, hint)


def list_file_aliases(files: list[Path], pattern: Path) -> list[list[str]]:
    """Return each naming scheme that gives `files` distinct keys, as a list with one key for each file.

    A key is the name without its extension, the text that `*` in `pattern` matched, or the full name. If none of
    these is distinct, it is the path.
    """
    literal_parts = re.split(r"\*+(?:[/\\]\*+)*", str(pattern))
    regex = re.compile("(.*)".join(map(re.escape, literal_parts)), re.DOTALL | re.IGNORECASE)
    stems = [strip_compression_suffix(file).stem for file in files]
    wildcard_texts = [match[1] if (match := regex.fullmatch(str(file))) else str(file) for file in files]
    full_names = [file.name for file in files]
    distinct_schemes = [keys for keys in (stems, wildcard_texts, full_names) if len(set(keys)) == len(files)]
    return distinct_schemes or [[file.as_posix() for file in files]]


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without a final extension such as `.gz`."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSION_MODULES else path


@contextmanager
def translate_read_errors(path: Path, span: Span | None) -> Iterator[None]:
    """Convert the I/O and decompression errors of the block to a `SpecError` that names `path`."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile) as error:
        hint = "check that the file is complete, and has the format that its extension says"
        raise make_error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}", span, hint) from None


@contextmanager
def open_decompressed(path: Path, span: Span | None, member: str | None = None) -> Iterator[tuple[IO[bytes], str]]:
    """Yield a stream of the decompressed content of `path`, and its name. `member` selects one file of an archive."""
    with translate_read_errors(path, span):
        if path.name.lower().endswith(_TAR_SUFFIXES):
            with tarfile.open(path) as tar:
                name = _choose_member(path, _iter_tar_members(tar, path, span), member, span)
                yield cast(IO[bytes], tar.extractfile(name)), name
        elif module_name := _COMPRESSION_MODULES.get(path.suffix.lower()):
            with import_module(module_name).open(path, "rb") as stream:
                yield stream, path.stem
        elif path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                name = _choose_member(path, archive.namelist(), member, span)
                if archive.getinfo(name).flag_bits & _ZIP_ENCRYPTED_FLAG:
                    raise make_error(f"{path} has a password", span, "unpack it first")
                with archive.open(name) as stream:
                    yield stream, name
        else:
            with path.open("rb") as stream:
                yield stream, path.name


def _iter_tar_members(tar: tarfile.TarFile, path: Path, span: Span | None) -> Iterator[str]:
    """Yield the names of the files in `tar`. Listing decompresses it, so the size limit applies to the whole."""
    compressed_size = path.stat().st_size
    for entry in tar:
        check_compression_ratio(entry.offset_data + entry.size, compressed_size, path.name, span)
        if entry.isfile():
            yield entry.name


def _choose_member(path: Path, names: Iterable[str], requested_name: str | None, span: Span | None) -> str:
    """Return the one of `names` that ends with `requested_name`, or the only file if none is requested."""
    file_names = [name for name in names if not name.endswith("/") and not Path(name).name.startswith(".")]
    if requested_name and requested_name in file_names:
        return requested_name
    candidates = [name for name in file_names if not requested_name or name.endswith(f"/{requested_name}")]
    if len(candidates) == 1:
        return candidates[0]
    if requested_name and file_names and not candidates:
        hint = suggest_name(requested_name, (Path(name).name for name in file_names))
        raise make_error(f'{path} holds no "{requested_name}"', span, hint)
    hint = f'say which file to read, as in "{path.name}/{candidates[0]}"' if file_names else "pack it again"
    raise make_error(f"{path} holds {format_list(candidates) or 'nothing'}", span, hint)


def read_bytes(path: Path, span: Span | None, member: str | None = None) -> tuple[bytes, str]:
    """Return the decompressed content of `path`, or of its `member`, and its name. Raise past the size limits."""
    with open_decompressed(path, span, member) as (stream, name):
        file_size = path.stat().st_size
        check_decompressed_size(file_size, file_size, path.name, span)
        blocks = []
        total_size = 0
        while block := stream.read(max(file_size, MIN_READ_BYTES)):
            blocks.append(block)
            total_size += len(block)
            check_decompressed_size(total_size, file_size, path.name, span)
    return b"".join(blocks), name


def detect_encoding(data: bytes, file_name: str, context: ReadContext) -> str | None:
    """Return the option `encoding`, or else the encoding of `data`. Return None for ASCII, which needs no decoding."""
    if context.options.encoding or (data.isascii() and b"\0" not in data[:4]):
        return context.options.encoding
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)["encoding"]
    if not encoding:
        hint = "save it as CSV, Parquet, Excel, JSON Lines or ARFF; if it is text, set `encoding`"
        raise make_error(f"{file_name} is not a text file", context.span, hint)
    if not encoding.lower().startswith("utf"):
        training = context.log.training_conventions
        if training and training.encodings and encoding not in training.encodings:
            encoding = training.encodings[0]  # A few new rows say far less about a code page than training did.
        if encoding not in context.log.conventions.encodings:
            context.log.conventions.encodings.append(encoding)
        hint = 'if its letters come out wrong, save it as UTF-8 or name its encoding: encoding = "windows-1252"'
        context.warn(f"{file_name} is not Unicode, and is read as {encoding}", hint)
    return encoding


def to_utf8(data: bytes, file_name: str, context: ReadContext, encoding: str | None = None) -> bytes:
    """Convert `data` from `encoding`, or a detected one, to UTF-8 with LF line ends and no byte-order mark."""
    encoding = encoding or detect_encoding(data, file_name, context)
    if encoding:
        try:
            data = data.decode(encoding).removeprefix("\ufeff").encode()
        except UnicodeError as error:
            line_number = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            hint = 'save it as UTF-8, or name its encoding, such as encoding = "mac-roman"'
            raise make_error(f"line {line_number} of {file_name} is not {encoding} text", context.span, hint) from None
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
