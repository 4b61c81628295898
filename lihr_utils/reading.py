"""YAML, read as its writer meant it."""

import math
import re
from typing import Any

import yaml

MOST_VALUES, MOST_BYTES = 10_000, 1_000_000


class _Loader(yaml.SafeLoader):
    def __init__(self, content: str | bytes) -> None:
        super().__init__(content)
        self.values: float = 0
        self.values_under: dict[str | None, float] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Count an alias as all that it stands for: nine nested ones can make a billion values."""
        peek: Any = self.peek_event
        event, before = peek(), self.values
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self.values += self.values_under.get(event.anchor, math.inf)  # or it holds itself
        else:
            self.values += 1
            self.values_under[event.anchor] = self.values - before
        if self.values > MOST_VALUES:
            raise _problem(f"it holds over {MOST_VALUES:,} values, which is the limit", event)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if value.value == "" and not value.style:
                raise _problem(f"{key.value} has no value", key)
            if (name := str(key.value)) in seen:
                raise _problem(f"{name} is set twice", key)
            seen.add(name)
            try:
                self.construct_object(value, deep=True)
            except ValueError as error:
                raise _problem(f"{name}: {error}. If it is meant as text, quote it", key) from None
        return super().construct_mapping(node, deep)


def _problem(text: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=where.start_mark)


# YAML 1.1 reads 1e-4 as text, since it has no dot.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _construct_int(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads 010 as eight, and a time limit of 2:00:00 as 7,200."""
    if ":" in node.value:
        return str(node.value)
    decimal = re.fullmatch(r"[-+]?\d[\d_]*", node.value)
    return int(node.value.replace("_", "")) if decimal else loader.construct_yaml_int(node)


def _construct_date(loader: _Loader, node: yaml.ScalarNode) -> str:
    """No setting is a date, but a model's revision may be named after one."""
    loader.construct_yaml_timestamp(node)  # refuses a slip such as month 13
    return str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_int)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _construct_date)


def parse_yaml(content: str | bytes, where: str) -> Any:
    """Parse text, or bytes in UTF-8 or, with a BOM, in UTF-16. `where` is for messages."""
    if len(content) > MOST_BYTES:
        raise ValueError(f"{where}: it is longer than the limit of {MOST_BYTES:,} bytes.")
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{where}{line}: not valid YAML: {error.problem}.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where}: not valid YAML: {error}.") from None
    except yaml.YAMLError as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"{where}: not readable text ({reason}). Save it as UTF-8.") from None
