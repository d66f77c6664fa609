"""The sources of an `input`: each turns a column into features."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from taskgraph.graph.options.option_model import Choice, OrAuto, Quoted
from taskgraph.graph.options.read_options import Statistics

_ARCHIVE_MEMBER = re.compile(r"(?i)(?P<file>.+?\.(?:zip|tgz|tar(?:\.\w+)?))/(?P<sheet>.+)")


class InputSource(Choice):
    """One value of an `input` statement."""

    positional: ClassVar[tuple[str, ...]] = ("column",)
    column: Quoted = Field(description='name a column, in quotes: "column"')


class Columns(InputSource):
    """`"column"` or `"prefix_*"`: numbers or categories, by content."""

    kind = "column"

    def __str__(self) -> str:
        return f'"{self.column}"'


class Category(InputSource):
    """Codes that look like numbers, as categories."""

    kind = "category"


class DefaultText(InputSource):
    """The best default for text that needs no download."""

    kind = "text"


class Word(InputSource):
    """One word in each row, with features of its spelling as well."""

    kind = "word"


class Tfidf(InputSource):
    """Plain TF-IDF over lower-cased words of two letters or more."""

    kind = "tfidf"
    ngrams: int = Field(1, ge=1, le=4, description="The maximum n-gram length, in words.")
    min_df: int = Field(1, ge=1, description="A term must occur in this many training rows.")
    max_features: int | None = Field(None, ge=1, description="Keep this many terms, by document frequency.")
    sublinear: bool = Field(False, description="Count a term as 1 + log(count).")


class FileSource(InputSource):
    """A source that needs a file besides the table, in training and in prediction."""

    positional = ("column", "file")
    file: Quoted = Field(description='name the file after the column: ("column", "file")')
    sheet: Quoted | None = Field(None, description="The file in a zip archive, or the sheet of a workbook.")

    @model_validator(mode="before")
    @classmethod
    def _split_archive_path(cls, fields: Any) -> Any:
        """Split a `file` such as "all.zip/small.txt" into the archive and its member, as for a table."""
        match = None if fields.get("sheet") else _ARCHIVE_MEMBER.fullmatch(str(fields.get("file")))
        return fields | match.groupdict() if match else fields


class Lexicon(FileSource):
    """Category proportions from a LIWC-format .dic or .dicx, or pooled scores from a table of words."""

    kind = "lexicon"
    pool: Statistics = Field(
        ("mean",), min_length=1, description="The statistics that pool the scores of a text's words."
    )


class Vectors(FileSource):
    """Mean word vectors, from GloVe's text format or word2vec's text or binary one."""

    kind = "vectors"


class Embed(InputSource):
    """A frozen pretrained encoder over text, or over the image or audio files that the column names."""

    kind = "embed"
    model: Quoted = Field(
        description='name a Hugging Face model or a directory: model = "sentence-transformers/all-MiniLM-L6-v2"'
    )
    layer: Annotated[int | None, OrAuto] = Field(
        None,
        ge=0,
        description="The block whose output is used, counting from 1. Layer 0 is what the first block reads.",
    )


class MediaSource(InputSource):
    """A column of files, which only a `pretrained` net can read."""


class Image(MediaSource):
    """The image files that the column names, for a `pretrained` net."""

    kind = "image"
    size: Annotated[int | None, OrAuto] = Field(
        None, ge=32, le=2048, description="The side of the square that the encoder reads, in pixels."
    )
    augment: Literal["none", "mild", "mirror", "rotate"] = Field(
        "mild",
        description="How training augments an image: `mild` shifts it a little, `mirror` also swaps left and right, "
        "and `rotate` also makes quarter turns.",
    )


class Audio(MediaSource):
    """The audio files that the column names, for a `pretrained` net."""

    kind = "audio"


SOURCES: list[type[InputSource]] = [Category, DefaultText, Word, Tfidf, Lexicon, Vectors, Embed, Image, Audio]
