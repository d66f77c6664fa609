"""Font configuration for the Graphviz in pygraphviz's wheel, which includes no fonts."""

import html
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

FONT_FAMILY = "DejaVu Sans,Verdana,sans-serif"  # Verdana is about as wide, for viewers of an SVG
SYSTEM_FONT_DIRECTORIES = ("/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts")
FONTCONFIG_VARIABLE = "FONTCONFIG_FILE"
STDERR_DESCRIPTOR = 2


@contextmanager
def use_bundled_fonts() -> Iterator[None]:
    """Add matplotlib's DejaVu Sans to the system's fonts, unless the user has configured fontconfig.

    A minimal container has no fonts, and would draw every character as an empty square.
    """
    if FONTCONFIG_VARIABLE in os.environ:
        yield
        return
    bundled_directory = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf")
    directories = bundled_directory, *SYSTEM_FONT_DIRECTORIES
    elements = "".join(f"<dir>{html.escape(str(directory))}</dir>" for directory in directories)
    config = f'<fontconfig>{elements}<cachedir prefix="xdg">fontconfig</cachedir></fontconfig>'
    with TemporaryDirectory() as temporary_directory:
        config_path = Path(temporary_directory, "fonts.conf")
        config_path.write_text(config, "utf-8")
        os.environ[FONTCONFIG_VARIABLE] = str(config_path)
        try:
            yield
        finally:
            del os.environ[FONTCONFIG_VARIABLE]


@contextmanager
def suppress_fontconfig_warnings() -> Iterator[None]:
    """Filter fontconfig's warnings out of the standard error descriptor, and forward all other output.

    The wheel's fontconfig prints them from C, about the sample configuration of a newer system.
    """
    with TemporaryFile() as captured:
        original_descriptor = os.dup(STDERR_DESCRIPTOR)
        os.dup2(captured.fileno(), STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(original_descriptor, STDERR_DESCRIPTOR)
            os.close(original_descriptor)
            captured.seek(0)
            for line in captured:
                if not line.startswith(b"Fontconfig warning"):
                    sys.stderr.write(line.decode(errors="replace"))
