"""A recipe's YAML with its includes and `--set` overrides, as plain values."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import yaml

from espnet_ext.common.errors import UserError
from espnet_ext.data.table import read_lines

_PASTED_SPACE = re.compile("^[ \xa0]+|(?<=[:,])\xa0+")  # Web pages indent with no-break spaces.


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 2e-4 for a string.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789"))


def parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " (check the indentation: use spaces, not tabs)" if "block" in str(error.problem) else ""
        raise UserError(f"{where}{line}: {error.problem}{hint}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where}: {error}") from error


def merged(base: Any, change: Any) -> Any:
    """Mappings merge key by key, and null removes a key. Anything else replaces."""
    if not isinstance(change, dict):
        return change
    result = dict(base) if isinstance(base, dict) else {}
    for key, value in change.items():
        result[key] = merged(result.get(key), value)
    return {key: value for key, value in result.items() if value is not None}


def _read(path: Path, including: tuple[Path, ...]) -> Any:
    if not path.is_file():
        raise UserError(f"{path}: no such config file")
    if path.resolve() in including:
        raise UserError(f"{path} includes itself")
    lines = (_PASTED_SPACE.sub(lambda found: " " * len(found[0]), line.expandtabs(4)) for line in read_lines(path))
    values = parse_yaml("".join(lines), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path}: expected lines of 'key: value'")
    base = values.pop("include", None)
    return merged(_read(path.parent / str(base), (*including, path.resolve())) if base else {}, values)


def read_yaml(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    values: dict[str, Any] = _read(path, ())
    for override in overrides:
        keys, equals, text = override.partition("=")
        if not equals or not keys:
            raise UserError(f"--set {override}: expected key=value, such as train.epochs=3")
        change = parse_yaml(text, f"--set {keys}")
        for key in reversed(keys.split(".")):
            change = {key: change}
        values = merged(values, change)
    return values
