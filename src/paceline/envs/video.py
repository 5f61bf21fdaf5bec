"""Rollout videos, encoded in a thread while the episode goes on."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

_MAX_WAITING_FRAMES = 128


class VideoWriter:
    """Writes one H.264 file after another. Calls return at once, unless the encoder is far behind."""

    def __init__(self, fps: float) -> None:
        self._fps = Fraction(fps).limit_denominator(1001)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="video")
        self._waiting: deque[Future[None]] = deque()
        self._container: Any = None

    def add(self, path: Path, frame: np.ndarray) -> None:
        self._waiting.append(self._thread.submit(self._encode, path, frame))
        self.flush(_MAX_WAITING_FRAMES)

    def end_video(self) -> None:
        self._waiting.append(self._thread.submit(self._finish))

    def flush(self, leave: int = 0) -> None:
        """Wait until all but `leave` of the frames are encoded, and raise what the encoder raised."""
        while len(self._waiting) > leave:
            self._waiting.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _encode(self, path: Path, frame: np.ndarray) -> None:
        import av

        if self._container is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._container = av.open(str(path), "w")
            stream = self._container.add_stream("libx264", rate=self._fps, options={"preset": "veryfast"})
            # The format that every browser plays, which needs even sides.
            stream.pix_fmt = "yuv420p"
            stream.height, stream.width = (side + side % 2 for side in frame.shape[:2])
            stream.thread_count = 1
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
        self._container.mux(self._container.streams.video[0].encode(picture))

    def _finish(self) -> None:
        container, self._container = self._container, None
        with container:
            container.mux(container.streams.video[0].encode(None))
