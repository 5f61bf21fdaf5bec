"""Reads the items of someone else's datasets, whose `__getitem__` may draw random numbers or hold the GIL.

So it runs in processes, as under a DataLoader; but each item is seeded by itself, which makes its random
augmentation the same after a resume, and for any number of workers and ranks.
"""

import contextlib
import multiprocessing
import os
import random
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pickle import PicklingError
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_all_only
from torch.utils.data import default_collate

from paceline.errors import UserError
from paceline.launch.processes import die_with, ignore_stop_signals

_worker_datasets: list[Any] = []


class ItemReader:
    def __init__(self, datasets: Sequence[Any], workers: int) -> None:
        self._datasets = datasets
        self._pool = None
        if workers:
            # Forked, so nothing need pickle and no script is run again. But macOS's libraries crash in a fork.
            start = multiprocessing.get_context("spawn" if sys.platform == "darwin" else "fork")
            self._pool = ProcessPoolExecutor(workers, start, _start_worker, (datasets, os.getpid()))
            try:
                # Now, before the run's lock is taken, which the workers would inherit.
                self._pool.submit(int).result()
            except (BrokenProcessPool, PicklingError, TypeError, AttributeError) as error:
                raise UserError(
                    f"The processes that read {type(datasets[0]).__name__} can't start ({error}). On a Mac the "
                    'dataset must pickle, and the script must train under `if __name__ == "__main__":`. '
                    "Or set num_workers=0."
                ) from error

    def read(self, dataset: int, indices: Sequence[int], seeds: Sequence[int]) -> Any:
        """These items of the dataset with that number, stacked into a batch."""
        if self._pool is not None:
            return self._pool.submit(_read_in_worker, dataset, indices, seeds).result()
        with _generators_kept():
            return _read(self._datasets[dataset], indices, seeds)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


def _read(dataset: Any, indices: Sequence[int], seeds: Sequence[int]) -> Any:
    items = []
    for index, seed in zip(indices, seeds, strict=True):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        items.append(dataset[index])
    if not tree_all_only(torch.Tensor, lambda tensor: tensor.is_cpu, items[:1]):
        raise UserError(
            f"The items of {type(dataset).__name__} aren't on the CPU. Leave moving them to Paceline."
        )
    try:
        return default_collate(items)
    except (TypeError, RuntimeError, KeyError) as error:
        raise UserError(
            f"The items of {type(dataset).__name__} can't be stacked into a batch ({error}). "
            "Return tensors, arrays, numbers or text, alone or in dicts and tuples, padded to one shape."
        ) from error


def _read_in_worker(dataset: int, indices: Sequence[int], seeds: Sequence[int]) -> Any:
    return _read(_worker_datasets[dataset], indices, seeds)


def _start_worker(datasets: Sequence[Any], parent: int) -> None:
    _worker_datasets.extend(datasets)
    torch.set_num_threads(1)
    ignore_stop_signals()
    die_with(parent)


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
