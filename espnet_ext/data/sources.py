"""The entries of a `wav.scp`: files, shell commands and ark offsets."""

import glob
import io
import os
import re
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

import soundfile

from espnet_ext.common.errors import UserError

_ARK_ENTRY = re.compile(r"(.+):\d+")
_SCRIPT_SUFFIXES = (".sh", ".py", ".pl")
_SIGPIPE_STATUS = 128 + signal.SIGPIPE
_UPSTREAM_FAILED_STATUS = 199  # Reported when a pipeline's last command succeeded and an earlier one failed.
_EXIT_COMMAND = f"exit $(($? && $? != {_SIGPIPE_STATUS} && !${{PIPESTATUS[-1]}} ? {_UPSTREAM_FAILED_STATUS} : $?))"


class AudioError(UserError):
    pass


def is_command(source: str | Path) -> bool:
    """A string is a `wav.scp` entry; a Path is always a file, whatever its name looks like."""
    return isinstance(source, str) and source.endswith("|")


def _list_command_paths(command: str, directory: str = "") -> list[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError:  # Unbalanced quotes, which the shell will report.
        return []
    paths = []
    for previous, word in zip(["", *words], words, strict=False):
        expanded = os.path.expandvars(os.path.expanduser(word))
        if previous == "cd":
            directory = os.path.join(directory, expanded)
        elif previous == "-c" and " " in word:
            paths += _list_command_paths(word, directory)
        for name in filter(None, dict.fromkeys([word, expanded, expanded.partition("=")[2]])):
            matches = glob.glob(name, root_dir=directory or None) if glob.has_magic(name) else []
            paths += [os.path.join(directory, match) for match in (name, *sorted(matches))]
    return paths


def files_behind(source: str) -> list[str]:
    """Paths in a `wav.scp` entry that may be files, whose change would change the audio."""
    if is_command(source):
        return _list_command_paths(source)
    return [entry[1]] if (entry := _ARK_ENTRY.fullmatch(source)) else [source]


def get_file_state(path: str | Path) -> str | None:
    """A string that changes whenever the file does, or None if `path` is not a regular file."""
    with suppress(OSError, ValueError):
        if S_ISREG((stat := os.stat(path)).st_mode):
            return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return None


def is_program(path: str) -> bool:
    suffix = os.path.splitext(path)[1]
    return suffix in _SCRIPT_SUFFIXES or (not suffix and os.access(path, os.X_OK))


def _run_command(command: str) -> bytes:
    """A command may stop reading early, as `sox ... trim` does. Any other failure in the pipeline is an error."""
    script = f"{command}\n{_EXIT_COMMAND}"
    result = subprocess.run(["bash", "-o", "pipefail", "-c", script], capture_output=True, stdin=subprocess.DEVNULL)
    status, message = result.returncode, result.stderr.decode(errors="replace").strip()
    if status == _UPSTREAM_FAILED_STATUS:
        if "Broken pipe" not in message:  # ffmpeg ignores SIGPIPE, and fails with this message instead.
            raise AudioError(f"a command in the pipeline failed: {message}")
    elif status not in (0, _SIGPIPE_STATUS):
        raise AudioError(f"the command exited with {status}: {message}")
    return result.stdout


def _read_ark_entry(entry: str) -> bytes:
    import kaldiio

    archive, offset = entry.rsplit(":", 1)
    with open(archive, "rb") as file:
        file.seek(int(offset))
        if not file.read(5).startswith((b"RIFF", b"fLaC", b"AUDIO")):  # kaldiio would unpickle other entries.
            raise AudioError("there is no audio at that offset")
    rate, samples = kaldiio.load_mat(entry)
    if samples.dtype.kind == "u":  # 8-bit WAV is unsigned.
        samples = samples / 128 - 1
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, "PCM_32" if samples.dtype.kind == "i" else "FLOAT", format="WAV")
    return buffer.getvalue()


def open_source(source: str | Path) -> BinaryIO:
    """The encoded audio, as a seekable binary file."""
    if os.path.isfile(source):
        return open(source, "rb", buffering=0)
    if is_command(source):
        return io.BytesIO(_run_command(str(source)[:-1]))
    if isinstance(source, str) and _ARK_ENTRY.fullmatch(source):
        return io.BytesIO(_read_ark_entry(source))
    raise AudioError("no such file")
