"""Reads `params.yaml` as DVC does, and applies the overrides of `-S` to it."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

from sgdlab.utils.errors import StudyError, format_choices

PARAMS_FILE = Path("params.yaml")
MAX_NODE_COUNT = 100_000


def read_yaml(path: Path) -> Any:
    """Return the YAML document in `path`, with each alias replaced by a copy.

    Raise a StudyError if it is unreadable or expands to more than `MAX_NODE_COUNT` nodes.
    """
    try:
        if b"*" in (content := path.read_bytes()):
            _check_node_count(content)
        return _copy_aliases(YAML(typ="safe").load(path))
    except (OSError, YAMLError, RecursionError) as error:
        raise StudyError(f"cannot read {path}: {error}") from None


def _check_node_count(content: bytes) -> None:
    """Count from the parser's events, since merge keys are expanded while a document is loaded."""
    node_count, anchor_sizes, open_collections = 0, dict[str | None, int](), []
    for event in YAML(typ="safe").parse(content):
        if isinstance(event, AliasEvent):
            node_count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, CollectionStartEvent):
            open_collections.append((event.anchor, node_count))
            anchor_sizes[event.anchor] = MAX_NODE_COUNT  # an alias inside it expands infinitely
            node_count += 1
        elif isinstance(event, CollectionEndEvent):
            anchor, initial_count = open_collections.pop()
            anchor_sizes[anchor] = node_count - initial_count
        elif isinstance(event, ScalarEvent):
            anchor_sizes[event.anchor] = 1
            node_count += 1
        if node_count > MAX_NODE_COUNT:
            raise YAMLError(
                f"with its aliases expanded, it exceeds the limit of {MAX_NODE_COUNT:,} values "
                f"at line {event.start_mark.line + 1}"
            )


def _copy_aliases(value: Any) -> Any:
    """Return a deep copy without shared nodes, so that an override changes only its own key."""
    if isinstance(value, dict):
        return {key: _copy_aliases(child) for key, child in value.items()}
    return list(map(_copy_aliases, value)) if isinstance(value, list) else value


def find_collection_alias_line(path: Path) -> int | None:
    """Return the line number of the first alias of a mapping or a list in `path`, if any."""
    read_yaml(path)  # reports a syntax error as a StudyError
    events = list(YAML(typ="safe").parse(path.read_bytes()))
    anchors = {event.anchor for event in events if isinstance(event, CollectionStartEvent)}
    aliases = (e for e in events if isinstance(e, AliasEvent) and e.anchor in anchors)
    return next((alias.start_mark.line + 1 for alias in aliases), None)


def dump_yaml(value: Any) -> str:
    """Return `value` as a YAML document."""
    YAML().dump(value, buffer := io.StringIO())
    return buffer.getvalue()


def apply_override(params: Any, override: str) -> None:
    """Apply `override` to `params` in place. It has the syntax of `dvc exp run -S`.

    `a.b=1` replaces the value of an existing key, `+a.b=1` also creates the key and its parents,
    and `~a.b` removes it.
    """
    parsed = _parse_override(override)
    dotted_key = override.partition("=")[0].lstrip("+~")
    creates_keys = parsed.is_add() or parsed.is_force_add()
    node = params
    for key in dotted_key.split("."):
        if creates_keys and isinstance(node, dict):
            node.setdefault(key, {})
        parent = node if isinstance(node, dict) else {}
        if key not in parent:
            hint = "" if parsed.is_delete() or creates_keys else f". To add it: +{override}"
            raise StudyError(
                f"{dotted_key} names the unknown key {key}; {format_choices(key, parent)}{hint}"
            )
        node = parent[key]
    if parsed.is_delete():
        del parent[key]
    else:
        parent[key] = parsed.value()


def _parse_override(override: str) -> Any:
    """Return Hydra's `Override` for the text `override`, which must not be a sweep."""
    try:  # deferred: the import takes longer than most commands need to start
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException
    except ImportError:
        raise StudyError("-S needs Hydra's override parser: pip install hydra-core") from None

    dotted_key, equals_sign, _ = override.partition("=")
    if not (equals_sign or override.startswith("~")):
        raise StudyError(f"{override!r} must have the form key=value")
    try:
        (parsed,) = OverridesParser.create().parse_overrides([override])
    except (HydraException, RecursionError) as error:
        reason = str(error).partition("\n")[0]
        raise StudyError(
            f"cannot read the value of {dotted_key}: {reason}. Text with accents, brackets or "
            "other punctuation needs inner quotes, as in -S \"images.name='café'\""
        ) from None
    if parsed.is_sweep_override():
        raise StudyError(
            f"{override} is a sweep, which only `dvc exp run --queue` accepts. For a list, use "
            "brackets; for text with a comma, inner quotes"
        )
    return parsed
