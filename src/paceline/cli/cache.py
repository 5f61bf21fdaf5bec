"""`paceline cache`: what Paceline keeps on disk between runs, and a way to clear it."""

import argparse
import time
from collections.abc import Iterable
from pathlib import Path

from paceline.cli.output import show_help
from paceline.data.cache.folder import cache_home
from paceline.data.cache.listing import KINDS, Cached, default_folders, find_cached
from paceline.errors import UserError

_SHORT_ID = 8


def run(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "paceline cache",
        description="List or clear Paceline's caches. What a running job uses is kept. Datasets, checkpoints "
        "and all other files are never touched.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "action", nargs="?", choices=("list", "clear"), default="list", help="by default list"
    )
    parser.add_argument("only", nargs="*", metavar="ID_OR_KIND", help=f"IDs, or kinds: {', '.join(KINDS)}")
    parser.add_argument(
        "--dataset.cache_dir",
        dest="folder",
        metavar="FOLDER",
        help=f"the folder that runs were given, in place of {cache_home()}".replace("%", "%%"),
    )
    flags = parser.parse_intermixed_args(argv)
    folder = cache_home() if flags.folder is None else Path(flags.folder).expanduser()
    if flags.folder is not None and not (flags.folder and folder.is_dir()):
        raise UserError(
            f"--dataset.cache_dir={flags.folder} is no folder. Give the one that runs were given."
        )
    chosen = _choose(find_cached([folder] if flags.folder else default_folders()), flags.only)
    if not chosen:
        print(f"Nothing{' of that kind' * bool(flags.only)} is cached in {folder}.")
    elif flags.action == "list":
        show_help(f"{_table(chosen)}\n\n{_total(chosen)} in {folder}.")
    else:
        _clear(chosen)


def _choose(found: list[Cached], words: list[str]) -> list[Cached]:
    def is_named(each: Cached, word: str) -> bool:
        return word == each.kind or (len(word) >= _SHORT_ID and each.key.startswith(word))

    for word in words:
        if word not in KINDS and not any(is_named(each, word) for each in found):
            raise UserError(
                f"{word!r} is neither an ID that `paceline cache` lists nor a kind. Kinds: {', '.join(KINDS)}."
            )
    return [each for each in found if not words or any(is_named(each, word) for word in words)]


def _clear(chosen: list[Cached]) -> None:
    obstacles = {each: each.clear() for each in chosen}
    print(f"Cleared {_total(each for each in chosen if not obstacles[each])}.")
    for each in filter(obstacles.get, chosen):
        print(f"Kept {each.key[:_SHORT_ID]} ({obstacles[each]}): {_label(each)}")


def _table(chosen: list[Cached]) -> str:
    rows = [("ID", "Kind", "On disk", "When full", "Last used", "What")]
    for each in chosen:
        used = each.obstacle or time.strftime("%Y-%m-%d %H:%M", time.localtime(each.used_at))
        rows.append(
            (each.key[:_SHORT_ID], each.kind, _size(each.written), _size(each.size), used, _label(each))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>><<", widths, strict=True)
        ).rstrip()
        for row in rows
    )


def _label(cached: Cached) -> str:
    """It holds a dataset's own words, which mustn't steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in cached.label)


def _total(entries: Iterable[Cached]) -> str:
    sizes = [each.written for each in entries]
    return f"{len(sizes):,} {'entry' if len(sizes) == 1 else 'entries'}, {_size(sum(sizes))}"


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
