"""Walks TorchTitan's nested configs, and copies them with some parts replaced."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any


def children_of(node: Any) -> list[tuple[Any, Any]]:
    """Gives the fields of a config, or the items of a collection, each with its name."""
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return list(node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list | tuple) else ())


def nodes_of(node: Any) -> Iterator[Any]:
    """Gives a config and everything in it."""
    yield node
    for _, child in children_of(node):
        yield from nodes_of(child)


def with_nodes(node: Any, replacements: Mapping[int, Any]) -> Any:
    """Gives a copy of a config in which the nodes with those ids are replaced."""
    if id(node) in replacements:
        return replacements[id(node)]
    if not any(id(each) in replacements for each in nodes_of(node)):
        return node
    if isinstance(node, list | tuple):
        return type(node)(with_nodes(child, replacements) for child in node)
    if isinstance(node, dict):
        return {key: with_nodes(child, replacements) for key, child in node.items()}
    fields = (field.name for field in dataclasses.fields(node) if field.init)
    return dataclasses.replace(node, **{name: with_nodes(getattr(node, name), replacements) for name in fields})
