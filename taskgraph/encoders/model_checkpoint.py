"""Resolves a model's name to its files. A run saves the result, and predicts with the same files."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from taskgraph.diagnostics import SpecError, make_error
from taskgraph.graph.options.node_options import Pretrained
from taskgraph.graph.options.source_options import Embed
from taskgraph.schema import Settings
from taskgraph.tables.raw_table import ReadLog

# Increment this whenever a change alters the vectors of an encoder. A run predicts with the version that it saved.
# Runs of format 1 have version 1. Version 2 checks for missing weights, and uses an audio model's own window. Version 3
# applies `embed` to speech models through `AudioEncoder`.
PREPROCESSING_VERSION = 3
MODULES_FILE = "modules.json"  # marks a sentence-transformers model
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class ModelCheckpoint:
    """The files of the model that `source` names, and how they are applied."""

    source: Embed | Pretrained
    directory: Path | None  # None for a model of the hub
    revision: str = ""  # the hub's commit, or a hash of the directory; format 1 saved no commit
    preprocessing_version: int = PREPROCESSING_VERSION
    uses_sentence_transformers: bool = False

    @property
    def is_for_embed(self) -> bool:
        """Whether an `embed` source names the model, and not a `pretrained` net."""
        return isinstance(self.source, Embed)

    @property
    def location(self) -> str:
        """The path or hub name to pass to transformers."""
        return str(self.directory or self.source.model)

    @property
    def commit(self) -> str | None:
        """The hub's commit, if the model is pinned to one."""
        return None if self.directory else self.revision or None

    @property
    def settings(self) -> Settings:
        """What a run saves for `find_checkpoint`. The keys are part of the saved format."""
        return {
            "revision": self.revision,
            "recipe": self.preprocessing_version,
            "sentences": self.uses_sentence_transformers,
        }

    @property
    def cache_key(self) -> str:
        """The model's key in the cache of embeddings."""
        suffix = " sentences" if self.uses_sentence_transformers else ""
        return f"{self.preprocessing_version} {self.revision or self.source.model}{suffix}"

    def make_error(self, problem: str, hint: str) -> SpecError:
        """Return an error whose message is the model's name followed by `problem`."""
        return make_error(f'the model "{self.source.model}" {problem}', self.source.get_span("model"), hint)

    @contextmanager
    def translate_load_errors(self) -> Iterator[None]:
        """Turn any exception that loading the model raises into a `SpecError`."""
        try:
            yield
        except SpecError:
            raise
        except ImportError as error:
            message = f"a pretrained model needs a package that is not installed: {_get_first_line(error)}"
            raise make_error(message, self.source.get_span(), 'pip install "taskgraph-dsl[embed]"') from None
        except Exception as error:  # the hub, the file formats and the model classes share no error type
            if "trust_remote_code" in str(error):
                hint = "choose a model whose architecture is part of transformers"
                raise self.make_error("needs code of its own, which is never run", hint) from None
            hint = "check the name and the connection, or name a directory that holds it"
            revision = f" at revision {self.commit}" if self.commit else ""
            raise self.make_error(f"cannot be loaded{revision}: {_get_first_line(error)}", hint) from None


def find_checkpoint(source: Embed | Pretrained, base_directory: Path, saved: Settings | None) -> ModelCheckpoint:
    """Return the checkpoint that a run's `saved` settings record; or in training, the one that `source` names now.

    A path in `source` is relative to `base_directory`.
    """
    path = base_directory / Path(source.model).expanduser()
    if path.is_dir():
        checkpoint = ModelCheckpoint(source, path, _hash_directory(path))
    else:
        checkpoint = ModelCheckpoint(source, None)
    if saved is None:
        check_model_directory(source, base_directory)
        with checkpoint.translate_load_errors():
            if checkpoint.directory:
                return replace(checkpoint, uses_sentence_transformers=(path / MODULES_FILE).is_file())
            return _pin_revision(checkpoint)
    if not saved:  # format 1
        return replace(checkpoint, preprocessing_version=1)
    if checkpoint.directory and checkpoint.revision != saved["revision"]:
        hint = "restore its files, or train the run again"
        raise checkpoint.make_error("is not the one that the run was trained with", hint)
    return ModelCheckpoint(source, checkpoint.directory, saved["revision"], saved["recipe"], saved["sentences"])


def check_model_directory(source: Embed | Pretrained, base_directory: Path) -> None:
    """Raise an error if `source` names neither a possible model of the hub nor a directory under `base_directory`."""
    path = base_directory / Path(source.model).expanduser()
    if not (_HUB_NAME.fullmatch(source.model) or path.is_dir()):
        hint = 'name a directory, relative to the spec, or a model of Hugging Face, as in "owner/model"'
        raise make_error(f'there is no directory "{source.model}"', source.get_span("model"), hint)


def require_known_pooling(checkpoint: ModelCheckpoint) -> None:
    """Raise an error if `checkpoint` may be a sentence-transformers model whose `MODULES_FILE` was never downloaded.

    transformers fetches only the files that it needs, so offline, an absent file proves nothing without a record of
    the hub's listing. A model that was saved with a head, such as one for masked words, is taken to be a plain one.
    """
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    if checkpoint.directory or checkpoint.uses_sentence_transformers:
        return
    repository = checkpoint.location
    if try_to_load_from_cache(repository, MODULES_FILE, revision=checkpoint.commit) is not None:
        return  # It is known to be absent.
    with suppress(CachedRepoTreeNotFoundError):
        get_cached_repo_tree(repository, revision=checkpoint.commit)
        return

    config_path = try_to_load_from_cache(repository, "config.json", revision=checkpoint.commit)
    config = json.loads(Path(config_path).read_bytes()) if isinstance(config_path, str) else {}
    has_head = any(re.search("For[A-Z]|LMHead", name) for name in config.get("architectures") or ())
    if not has_head or repository.startswith("sentence-transformers/"):
        problem = f"was downloaded in part, so it is not known offline whether {MODULES_FILE} sets its pooling"
        hint = "run once with a connection; or set `layer`, to take the plain mean of that layer"
        raise checkpoint.make_error(problem, hint)


def _pin_revision(checkpoint: ModelCheckpoint) -> ModelCheckpoint:
    """Set `checkpoint` to the hub's current commit. Offline, the hub's client answers from earlier downloads."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    snapshot = Path(snapshot_download(checkpoint.source.model, allow_patterns=["config.json", MODULES_FILE]))
    return replace(checkpoint, revision=snapshot.name, uses_sentence_transformers=(snapshot / MODULES_FILE).is_file())


def _hash_directory(directory: Path) -> str:
    """Hash the files in `directory`. Hidden ones are left out, as they are from the copy in a run directory."""
    log = ReadLog()
    for name in sorted(file.relative_to(directory).as_posix() for file in directory.rglob("*") if file.is_file()):
        if "/." not in f"/{name}":
            log.hash.update(name.encode())
            log.add_file(directory / name)
    return log.hash.hexdigest()


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
