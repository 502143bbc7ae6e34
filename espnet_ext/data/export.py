"""Units for other tools."""

from collections.abc import Iterable
from pathlib import Path

from espnet_ext.common.errors import UserError
from espnet_ext.data.sequences import Ints

CJK_CODE_POINTS = range(0x4E00, 0xA000)


def unit_line(key: str, units: Ints, form: str) -> str:
    """`asr2` writes unit i as the character U+4E00 + i, without spaces, as ESPnet's own recipe does."""
    if form != "asr2":
        return " ".join([key, *map(str, units.tolist())])
    if units.max(initial=0) >= len(CJK_CODE_POINTS):
        raise UserError(f"ESPnet's asr2 has characters for {len(CJK_CODE_POINTS)} units only")
    return f"{key} {''.join(chr(CJK_CODE_POINTS[unit]) for unit in units.tolist())}"


def write_ark(ark: Path, rows: Iterable[tuple[str, Ints]]) -> None:
    """Kaldi integer vectors, indexed by an `.scp` of the same name."""
    import kaldiio

    if ark.suffix != ".ark":
        raise UserError(f"{ark}: the archive's name must end in .ark")
    ark.parent.mkdir(parents=True, exist_ok=True)
    with ark.absolute().open("wb") as archive, ark.with_suffix(".scp").open("w", encoding="utf-8") as index:
        for key, units in rows:
            kaldiio.save_ark(archive, {key: units.astype("int32")}, scp=index)
