"""The files of a published vision-language model, from a folder or from the Hub."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paceline.errors import UserError


@functools.cache
def read_config(name: str) -> Any:
    with _reading("settings", name) as transformers:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def read_tokenizer(name: str) -> Any:
    with _reading("tokenizer", name) as transformers:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def weight_files(name: str) -> list[str]:
    """The paths of its safetensors files."""
    with _reading("weights", name) as transformers:
        hub = transformers.utils.hub
        index = hub.cached_file(
            name,
            "model.safetensors.index.json",
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        if index is None:
            return [hub.cached_file(name, "model.safetensors")]
        return hub.get_checkpoint_shard_files(name, index)[0]


@contextmanager
def _reading(what: str, name: str) -> Iterator[Any]:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise UserError("This policy needs transformers. Install it: pip install 'paceline[vla]'") from error
    try:
        yield transformers
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Can't read the {what} of {name}: {cause}\n"
            "Check the name and the connection. For a gated model, accept its terms on the Hub "
            "and run `hf auth login`."
        ) from error
