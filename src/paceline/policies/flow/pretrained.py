"""The files of a published vision-language model: from a folder, the Hub, or the copy in a checkpoint."""

import functools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paceline.errors import UserError
from paceline.policies.flow.config import FlowConfig

_SIZES = "config.json"


def read_sizes(config: FlowConfig) -> Any:
    """The settings of the model that the tokenizer belongs to."""
    if _SIZES not in (files := config.tokenizer_files or {}):
        return read_config(config.tokenizer)
    with _reading("settings", config.tokenizer, {_SIZES: files[_SIZES]}) as (transformers, folder, _):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


@functools.cache
def read_config(name: str) -> Any:
    with _reading("settings", name) as (transformers, source, revision):
        return transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)


def read_tokenizer(config: FlowConfig) -> Any:
    with _reading("tokenizer", config.tokenizer, config.tokenizer_files) as (transformers, source, revision):
        return transformers.AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)


def pack_tokenizer(config: FlowConfig) -> dict[str, bytes]:
    """What a checkpoint must carry to need no other folder."""
    with tempfile.TemporaryDirectory() as folder:
        read_tokenizer(config).save_pretrained(folder)
        files = read_folder(Path(folder))
    if config.sized_by_vlm:
        files[_SIZES] = read_sizes(config).to_json_string().encode()
    return files


def read_folder(folder: Path) -> dict[str, bytes]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def weight_files(name: str) -> list[str]:
    """The paths of its safetensors files."""
    with _reading("weights", name) as (transformers, source, revision):
        hub = transformers.utils.hub
        index = hub.cached_file(
            source,
            "model.safetensors.index.json",
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        if index is None:
            return [hub.cached_file(source, "model.safetensors", revision=revision)]
        return hub.get_checkpoint_shard_files(source, index, revision=revision)[0]


@contextmanager
def _reading(
    what: str, name: str, files: Mapping[str, bytes] | None = None
) -> Iterator[tuple[Any, str, str | None]]:
    """Yields transformers, with the folder or repository and the revision for it to read."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise UserError("This policy needs transformers. Install it: pip install 'paceline[vla]'") from error
    if files:
        with tempfile.TemporaryDirectory() as folder:
            write_folder(Path(folder), files)
            try:
                yield transformers, folder, None
            except Exception as error:  # the tokenizers library raises no narrower one
                raise UserError(
                    f"The checkpoint's tokenizer/ is damaged ({_first_line(error)}). Copy or download it again."
                ) from error
        return
    is_folder = Path(name).is_absolute() or Path(name).exists()
    source, _, revision = (name, "", "") if is_folder else name.partition("@")
    try:
        yield transformers, source, revision or None
    except (OSError, ValueError) as error:
        raise UserError(
            f"Can't read the {what} of {name}: {_first_line(error)}\n"
            "Check the name and the connection. For a gated model, accept its terms on the Hub "
            "and run `hf auth login`."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
