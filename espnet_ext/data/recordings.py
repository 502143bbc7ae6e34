"""Random access to recordings that can't seek exactly: each is decoded once, into an unnamed temporary file."""

import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from espnet_ext.common.parallel import cores
from espnet_ext.data.decoding import Samples
from espnet_ext.data.sources import AudioError, files_behind, get_file_state

_MAX_CACHE_BYTES = 2 << 30
_MAX_CACHE_ENTRIES = 256  # Each holds a file descriptor.


class DecodedRecording(NamedTuple):
    rate: int
    samples: Samples


def _store_blocks(blocks: Iterable[tuple[int, Samples]]) -> DecodedRecording:
    rate, channel_count = 0, 0
    with tempfile.TemporaryFile() as file:
        for block_rate, block in blocks:
            rate, channel_count = block_rate, block.shape[1]
            file.write(block.tobytes())
        if not file.tell():
            raise AudioError("it is empty")
        file.flush()
        return DecodedRecording(rate, np.memmap(file, np.float32, "r").reshape(-1, channel_count))


@dataclass
class _CacheEntry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    recording: DecodedRecording | None = None
    error: str = ""


class RecordingCache:
    """A thread-safe LRU cache. Threads that ask for one recording wait for a single decode, and share its error."""

    def __init__(self) -> None:
        self.clear()
        os.register_at_fork(after_in_child=self.clear)  # Another thread may hold a lock.

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, _CacheEntry] = OrderedDict()

    def get_recording(
        self, source: str | Path, decode: Callable[[], Iterable[tuple[int, Samples]]]
    ) -> DecodedRecording:
        """Calls `decode` unless `source` is cached and its files are unchanged."""
        paths = [source] if isinstance(source, Path) else [source, *files_behind(source)]
        key = (source, os.getcwd(), *map(get_file_state, paths))
        with self._lock:
            entry = self._entries.setdefault(key, _CacheEntry())
            self._entries.move_to_end(key)
        with entry.lock:
            if entry.recording is None and not entry.error:
                try:
                    entry.recording = _store_blocks(decode())
                except AudioError as error:
                    entry.error = str(error)
                self._evict_entries()
        if entry.recording is None:
            raise AudioError(entry.error)
        return entry.recording

    def _evict_entries(self) -> None:
        """Keeps one recording per core whatever their size, since each thread may be reading its own."""
        with self._lock:
            sizes = {key: e.recording.samples.nbytes if e.recording else 0 for key, e in self._entries.items()}
            total_bytes = sum(sizes.values())
            for key in list(sizes)[: -cores()]:
                if total_bytes <= _MAX_CACHE_BYTES and len(self._entries) <= _MAX_CACHE_ENTRIES:
                    break
                total_bytes -= sizes[key]
                del self._entries[key]


RECORDING_CACHE = RecordingCache()
