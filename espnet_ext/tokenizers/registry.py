"""Tokenizers by name, and fitted tokenizers on disk."""

import inspect
import re
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from espnet_ext.common.errors import UserError, unknown
from espnet_ext.common.files import file_digest, read_versioned, write_json
from espnet_ext.common.imports import find_imported_files
from espnet_ext.data.audio import Wave
from espnet_ext.tokenizers.base import MAX_UNITS, Tokenizer, Units
from espnet_ext.tokenizers.batching import check_units

if TYPE_CHECKING:
    from espnet_ext.tokenizers.encoders.pool import EncoderPool

FORMAT = 1
DESCRIPTION = "espnet_ext_tokenizer.json"
ENTRY_POINTS = "espnet_ext.tokenizers"
_BUILT_IN = {
    "kmeans": "espnet_ext.tokenizers.ssl:SslTokenizer",
    "precomputed": "espnet_ext.tokenizers.precomputed:PrecomputedTokenizer",
    "stabletoken": "espnet_ext.tokenizers.stable.tokenizer:StableTokenizer",
}


def tokenizer_class(name: str, untrusted: Path | None = None) -> type[Tokenizer]:
    """`name` is built in, an entry point, or `module:Class`. No module is imported from inside `untrusted`."""
    target = name if ":" in name else _registered(name)
    module, _, attribute = target.partition(":")
    if not re.fullmatch(r"\w+(\.\w+)*", module) or "__main__" in module:
        raise UserError(f"the tokenizer '{name}' is not of the form module:Class")
    if untrusted and (spec := find_spec(module.split(".")[0])):
        places = [*(spec.submodule_search_locations or []), *([spec.origin] if spec.has_location else [])]
        if any(Path(str(place)).resolve().is_relative_to(untrusted.resolve()) for place in places):
            raise UserError(f"the tokenizer '{name}' would run code from inside {untrusted}, which is never done")
    try:
        members = vars(import_module(module))
    except ImportError as error:
        raise UserError(
            f"can't import the tokenizer '{name}' ({error}): install it, or put its recipe's folder on PYTHONPATH"
        ) from error
    classes = {
        k: v for k, v in members.items() if isinstance(v, type) and issubclass(v, Tokenizer) and v is not Tokenizer
    }
    if attribute not in classes:
        raise unknown(f"Tokenizer class in {module}:", attribute, classes)
    if inspect.isabstract(found := classes[attribute]):
        raise UserError(f"the tokenizer '{name}' does not define {', '.join(sorted(found.__abstractmethods__))}")
    return found


def _registered(name: str) -> str:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    points = entry_points(group=ENTRY_POINTS)
    targets = sorted({point.value for point in points if point.name == name})
    if not targets:
        raise unknown("tokenizer", name, [*_BUILT_IN, *points.names])
    if len(targets) > 1:
        raise UserError(f"several packages register the tokenizer '{name}': name one of {', '.join(targets)}")
    return targets[0]


def identity_of(name: str, conf: dict[str, Any]) -> dict[str, Any]:
    """All that decides a tokenizer's units, including the source of a plug-in and of the modules that it imports."""
    kind = tokenizer_class(name)
    identity = {"tokenizer": name, **kind.identity(kind.Config.parse(conf, f"the tokenizer {name}"))}
    if name in _BUILT_IN:
        return identity
    class_file = Path(inspect.getfile(kind))
    identity["code"] = file_digest(class_file)
    named_module = (name if ":" in name else _registered(name)).partition(":")[0]
    files = find_imported_files([named_module, kind.__module__])
    imports = {key: file_digest(file) for key, file in files.items() if file != class_file and file.stat().st_size}
    return identity | {"imports": imports} if imports else identity


def describe_tokenizer(name: str, tokenizer: Tokenizer, directory: Path) -> None:
    """Makes a directory that `fit` has filled into one that `load_tokenizer` opens."""
    write_json(directory / DESCRIPTION, {"format": FORMAT, "tokenizer": name, "conf": tokenizer.config.plain()})


def load_tokenizer(directory: Path, encoders: "EncoderPool", untrusted: Path | None = None) -> Tokenizer:
    stored = read_versioned(directory / DESCRIPTION, FORMAT)
    kind = tokenizer_class(stored["tokenizer"], untrusted or directory)
    tokenizer = kind(kind.Config.parse(stored["conf"], str(directory)), encoders)
    tokenizer.load(directory)
    if not 0 < getattr(tokenizer, "n_units", 0) <= MAX_UNITS:
        raise UserError(f"{kind.__name__}.load must set n_units, from 1 to {MAX_UNITS}")
    return tokenizer


def checked_units(tokenizer: Tokenizer, wave: Wave) -> Units:
    return check_units(tokenizer, tokenizer.encode(wave))
