"""Strictly checked settings."""

import re
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from espnet_ext.common.errors import UserError, unknown


def _choices_in(annotation: Any) -> set[str]:
    """The words that a field's Literal types allow."""
    return {annotation} if isinstance(annotation, str) else set().union(*map(_choices_in, get_args(annotation)))


def _as_chosen(value: Any, choices: set[str]) -> Any:
    if isinstance(value, list):
        return [_as_chosen(one, choices) for one in value]
    return value.lower() if isinstance(value, str) and value.lower() in choices else value


class Options(BaseModel):
    """Frozen settings in which a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """A choice may be in any letter case, but a switch is no number."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and re.search(r"\b(int|float)\b", str(annotation)):
            raise ValueError("expected a number")
        return _as_chosen(value, _choices_in(annotation))

    @classmethod
    def parse(cls, values: Any, where: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [cls._describe(problem) for problem in error.errors()]
            raise UserError("\n".join(f"{where}: {problem}" for problem in problems)) from error

    @classmethod
    def _describe(cls, problem: Any) -> str:
        path = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            return f"{path}: {unknown('key', str(problem['loc'][-1]), cls._keys_at(problem['loc'][:-1]))}"
        message = problem["msg"].removeprefix("Value error, ")
        got = "" if isinstance(problem["input"], dict) else f" (got {problem['input']!r})"
        return f"{path}: {message}{got}" if path else message

    @classmethod
    def _keys_at(cls, location: tuple[Any, ...]) -> list[str]:
        root = cls.model_json_schema()

        def resolved(schema: dict[str, Any]) -> dict[str, Any]:
            schema = schema.get("anyOf", [schema])[0]
            return root["$defs"][schema["$ref"].rsplit("/")[-1]] if "$ref" in schema else schema

        schema = root
        for part in location:
            entries = schema.get("patternProperties", {}).values()
            schema = resolved(schema.get("properties", {}).get(part) or schema.get("items") or next(iter(entries)))
        return list(schema["properties"])

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
