"""YAML as people type it, within limits that no real recipe or lock file comes near."""

import re
from pathlib import Path
from typing import Any

import yaml

from tuneline.errors import UserError, blame

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does. PyYAML's own rules make `5e-5` a string, `no` false and `010` eight."""

    yaml_implicit_resolvers: dict[Any, Any] = {}
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise UserError(f"it is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = f"the key '{key.value}' is given twice" if key.id == "scalar" else "a key must be a word"
                raise UserError(f"line {key.start_mark.line + 1}: {problem}")
            seen.add(key.value)
            if key.value != "<<":
                key.tag = "tag:yaml.org,2002:str"  # labels such as 0 and true are names too
        return node

    def construct_document(self, node: Any) -> Any:
        # Aliases let a few lines stand for billions of values, or contain themselves.
        pending = [(node, 0)]
        for _ in range(MAX_VALUES):
            if not pending:
                return super().construct_document(node)
            current, depth = pending.pop()
            if depth > MAX_DEPTH or len(pending) > MAX_VALUES:
                break
            if current.id != "scalar":
                pending += [(child[1] if current.id == "mapping" else child, depth + 1) for child in current.value]
        raise UserError(f"it expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def parse(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # Not the error's own text: that quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise UserError(f"line {line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(str(error)) from None


def read(path: Path) -> dict[str, Any]:
    with blame(str(path), OSError):
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        with blame("save it as UTF-8", UnicodeDecodeError):
            text = path.read_text(encoding="utf-8-sig")
        document = parse(text)
        if not isinstance(document, dict):
            raise UserError("expected `key: value` lines")
        return document


def dump(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes each string that either set of rules would read as something else, such as a commit `12e45`."""

    yaml_implicit_resolvers = {**yaml.SafeDumper.yaml_implicit_resolvers, **_Loader.yaml_implicit_resolvers}
