"""A frozen pydantic model whose errors read like the rest of the project's."""

from collections.abc import Mapping, Sized
from typing import Any, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lihr_utils.checks import brief, unknown_name

LONGEST_LIST = 1000


def whole(default: int | None, low: int, high: int) -> Any:
    return Field(default, ge=low, le=high, description=f"a whole number from {low} to {high:,}")


def at_least_zero(default: float | None) -> Any:
    return Field(default, ge=0, description="a finite number of at least 0")


def above_zero(default: float | None) -> Any:
    return Field(default, gt=0, description="a finite number above 0")


def share(default: float) -> Any:
    return Field(default, gt=0, le=1, description="a number in (0, 1]")


def list_of(default: list[Any], what: str) -> Any:
    return Field(default, min_length=1, description=f"a list of {what}")


class Settings(BaseModel):
    """Named values, checked when they are made. A field's description says what is allowed."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True
    )

    def __init__(self, /, **values: Any) -> None:
        fields = type(self).model_fields
        for name in values.keys() - fields.keys():
            raise unknown_name("setting", name, fields)
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = (self._explain(problem, values) for problem in error.errors())
            raise ValueError(" ".join(dict.fromkeys(problems))) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any], values: Mapping[str, Any]) -> str:
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
        name = problem["loc"][0]
        given = f"{name}={brief(values[name])}" if name in values else f"{name} is missing"
        allowed = cls.model_fields[name].description
        return f"{given}: must be {allowed}." if allowed else f"{given}: {problem['msg']}."

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        """Take `3` or `add,mul` for a list, and never True for the number 1."""
        field = cls.model_fields[str(info.field_name)]
        items = value if isinstance(value, list) else [value]
        if field.annotation is not bool and any(isinstance(item, bool) for item in items):
            raise ValueError(f"{info.field_name}={brief(value)}: must be {field.description}.")
        wants_list = list in map(get_origin, (field.annotation, *get_args(field.annotation)))
        if wants_list and isinstance(value, str | int | float):
            value = value.split(",") if isinstance(value, str) else items
        if wants_list and isinstance(value, Sized) and len(value) > LONGEST_LIST:
            raise ValueError(
                f"{info.field_name} has {len(value):,} entries: the limit is {LONGEST_LIST:,}."
            )
        return value

    @model_validator(mode="after")
    def _refuse_repeats(self) -> Self:
        for name, value in self:
            if isinstance(value, list) and len(set(value)) < len(value):
                raise ValueError(f"{name}={brief(value)}: must not name anything twice.")
        return self

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy with some settings changed."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**(given | changes))
