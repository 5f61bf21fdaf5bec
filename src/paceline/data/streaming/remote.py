"""One commit of a dataset on the Hub, read over a network that fails.

`hf_hub_download` can't be stopped, reads no part of a file, and keeps temporary files where no budget counts them.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from paceline.data.storage.files import INFO
from paceline.data.storage.hub import check_name, explain, find_commit, require_info
from paceline.errors import UserError

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8.0
_FIRST_CONTACT_S = 15.0
_WORTH_A_WARNING_S = 5.0


class Cancelled(Exception):
    """Nobody waits for this download any more."""


class RemoteFile(NamedTuple):
    size: int
    blob: str
    sha256: str | None
    """The Hub knows it for large files alone."""


@dataclass(frozen=True)
class Repo:
    repo_id: str
    commit: str
    files: dict[str, RemoteFile]
    timeout_s: float
    """For how long nothing may arrive."""

    def whole(self, name: str, cancelled: threading.Event) -> Iterator[bytes]:
        """A file's content. If that was damaged on the way, the error comes at its end."""
        file, digest = self.files[name], hashlib.sha256()
        for chunk in self.part(name, 0, file.size, cancelled):
            digest.update(chunk)
            yield chunk
        if file.sha256 not in (None, digest.hexdigest()):
            raise Garbled(f"{name} of {self.repo_id} keeps arriving damaged. Check any proxy or mirror.")

    def part(self, name: str, start: int, stop: int, cancelled: threading.Event) -> Iterator[bytes]:
        """After a failure it goes on from the last byte that arrived."""
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

        url = hf_hub_url(self.repo_id, name, repo_type="dataset", revision=self.commit)
        retries = _Retries(self.repo_id, name, self.timeout_s, cancelled)
        while start < stop:
            try:
                with (
                    http_stream_backoff(
                        "GET",
                        url,
                        headers=build_hf_headers()
                        | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"},
                        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                        max_retries=2,
                        base_wait_time=_FIRST_PAUSE_S,
                        retry_on_exceptions=(),
                        retry_on_status_codes=HTTPStatus.TOO_MANY_REQUESTS,  # it knows how long the Hub asks to wait
                    ) as response
                ):
                    hf_raise_for_status(response)
                    at = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
                    for chunk in response.iter_bytes():
                        if cancelled.is_set():
                            raise Cancelled
                        new, at = chunk[max(start - at, 0) : max(stop - at, 0)], at + len(chunk)
                        if new:
                            start += len(new)
                            retries.start_anew()
                            yield new
                if start < stop:
                    raise EOFError("the answer ended early")
            except Cancelled:
                raise
            except (
                Exception
            ) as error:  # the HTTP client's own errors differ between releases of huggingface_hub
                retries.pause_after(error)


class Garbled(UserError):
    """A download's checksum is wrong."""


def look_up(repo_id: str, revision: str | None, timeout_s: float) -> Repo:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    check_name(repo_id)
    # A machine without a network shouldn't take ten minutes to say so.
    retries = _Retries(repo_id, INFO, min(timeout_s, _FIRST_CONTACT_S), threading.Event(), revision)
    while True:
        try:
            name, commit = find_commit(repo_id, revision)
            retries.timeout_s = timeout_s
            tree = HfApi().list_repo_tree(repo_id, recursive=True, revision=commit, repo_type="dataset")
            files = {
                each.path: RemoteFile(each.size, each.blob_id, each.lfs.sha256 if each.lfs else None)
                for each in tree
                # This also keeps out any name that leads to another folder.
                if isinstance(each, RepoFile) and not any(part[:1] in "." for part in each.path.split("/"))
            }
            break
        except Exception as error:
            if _status(error):
                retries.timeout_s = timeout_s
            retries.pause_after(error)
    require_info(repo_id, name, files)
    return Repo(repo_id, commit, files, timeout_s)


@dataclass
class _Retries:
    repo_id: str
    what: str
    timeout_s: float
    cancelled: threading.Event
    revision: str | None = None

    def __post_init__(self) -> None:
        self.start_anew()

    def start_anew(self) -> None:
        self._since, self._pause_s = time.monotonic(), 0.0

    def pause_after(self, error: Exception) -> None:
        """Raises if another try would be in vain."""
        status, waited = _status(error), time.monotonic() - self._since
        may_pass = status in (408, 429) or status >= 500 if status else not isinstance(error, OSError)
        cause = f"HTTP {status}" if status else str(error).strip().split("\n")[0] or type(error).__name__
        if not may_pass:
            raise explain(error, self.repo_id, Path(self.what), self.revision) from None
        if waited >= self.timeout_s:
            raise UserError(
                f"The Hub has sent nothing of {self.what} of {self.repo_id} for {waited:.0f} s ({cause}). "
                "Check the network and try again, or raise --parallelism.timeout_s."
            ) from None
        level = logging.WARNING if waited > _WORTH_A_WARNING_S else logging.DEBUG
        log.log(level, "Fetching %s of %s failed (%s), and is tried again.", self.what, self.repo_id, cause)
        if self.cancelled.wait(self._pause_s):
            raise Cancelled from None
        self._pause_s = min(max(2 * self._pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
