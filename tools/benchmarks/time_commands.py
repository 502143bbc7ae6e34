"""What users wait for, on a recipe that has run: time_commands.py egs2/an4/asr2. Prints median seconds as JSON."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from espnet_ext.data.table import read_table, write_table


def seconds(*command: object, rounds: int = 3) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return round(statistics.median(times), 2)


def main() -> None:
    recipe, program = Path(sys.argv[1]).absolute(), Path(sys.executable).with_name("espnet-ext")
    pack, test = recipe / "exp/multiview/pack", recipe / "data/test"
    clips = list(read_table(test / "wav.scp").values())
    view = next(iter(json.loads((pack / "pack.json").read_text())["views"]))
    python = f"from espnet_ext import Speech2Text; Speech2Text.from_pretrained({str(pack)!r}, 'rover')({clips[0]!r})"
    with tempfile.TemporaryDirectory() as scratch:
        many = Path(scratch, "wav.scp")
        write_table(many, {f"u{number}": clip for number, clip in enumerate(islice(cycle(clips), 1000))})
        figures = {
            "--help": seconds(program, "--help"),
            "score": seconds(program, "score", test / "text", recipe / "exp/multiview/decode/rover/test/text"),
            "run.sh with nothing to do": seconds(recipe / "run.sh"),
            "start of a job without torch": seconds(sys.executable, "-c", "import espnet_ext.recipe.rounds"),
            "start of a job with torch": seconds(sys.executable, "-c", "import espnet_ext.decoder.recognition"),
            "start of a training job": seconds(sys.executable, "-c", "import espnet_ext.training.task, peft"),
            "transcribe, one clip, one view": seconds(program, "transcribe", pack, clips[0], "--view", view),
            "transcribe, one clip, rover": seconds(program, "transcribe", pack, clips[0], "--view", "rover"),
            "Speech2Text, one clip, rover": seconds(sys.executable, "-c", python),
            "transcribe, 1000 clips, one view": seconds(program, "transcribe", pack, many, "--view", view, rounds=1),
        }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
