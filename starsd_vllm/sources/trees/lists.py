"""Circular, doubly linked lists in an array of [nodes, 2].

A link is the distance to a neighbour, so in zeroed memory every node is alone. A list has a node of
its own, whose neighbours are its first and its last.
"""

from __future__ import annotations

from typing import Any

from starsd_vllm.sources.trees.state import inner

Links = Any


@inner
def after(links: Links, node: int) -> int:
    return node + links[node, 0]


@inner
def unlink(links: Links, node: int) -> None:
    """A node that is alone stays so."""
    following = node + links[node, 0]
    previous = node + links[node, 1]
    links[previous, 0] = following - previous
    links[following, 1] = previous - following
    links[node, 0] = links[node, 1] = 0


@inner
def push_front(links: Links, anchor: int, node: int) -> None:
    unlink(links, node)
    following = after(links, anchor)
    links[anchor, 0] = node - anchor
    links[node, 1] = anchor - node
    links[node, 0] = following - node
    links[following, 1] = node - following


@inner
def push_back(links: Links, anchor: int, node: int) -> None:
    unlink(links, node)
    push_front(links, anchor + links[anchor, 1], node)
