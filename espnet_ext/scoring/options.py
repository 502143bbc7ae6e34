"""The settings that select a metric, as a recipe's config and a packed model store them."""

from collections.abc import Iterable
from typing import Any

from pydantic import field_validator

from espnet_ext.common.errors import UserError
from espnet_ext.common.options import Options
from espnet_ext.data.normalize import parse_language
from espnet_ext.scoring.metric import Metric, UnitOption, resolve_metric


class MetricOptions(Options):
    unit: UnitOption = "auto"
    language: str | None = None
    case_sensitive: bool = False

    @field_validator("language", mode="before")
    @classmethod
    def _parse_language(cls, value: Any) -> str | None:
        if value is False:  # YAML reads Norwegian's code, `no`, as a boolean.
            return "no"
        try:
            return None if value is None else parse_language(str(value))
        except UserError as error:
            raise ValueError(str(error)) from error

    def resolve_metric(self, references: Iterable[str]) -> Metric:
        return resolve_metric(self.unit, self.language, self.case_sensitive, references)

    def get_metric_fields(self) -> dict[str, Any]:
        """Without the fields of a subclass."""
        return self.model_dump(include=set(MetricOptions.model_fields))
