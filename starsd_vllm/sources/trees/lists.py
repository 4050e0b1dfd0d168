"""Circular, doubly linked lists in one array.

`links` is [nodes, 2], with the distances from each node to the next one and to the previous one.
Since links are distances, every node in zeroed memory is alone, and the array needs no setting up.

Each list has a node of its own, its *anchor*. The list's first member follows the anchor, and its
last member precedes it. The anchor of an empty list is alone.
"""

from __future__ import annotations

from typing import Any

from starsd_vllm.sources.trees.state import inner

Links = Any
NEXT, PREVIOUS = range(2)


@inner
def after(links: Links, node: int) -> int:
    return node + links[node, NEXT]


@inner
def unlink(links: Links, node: int) -> None:
    """Take the node out of its list, if it is in one."""
    following = node + links[node, NEXT]
    previous = node + links[node, PREVIOUS]
    links[previous, NEXT] = following - previous
    links[following, PREVIOUS] = previous - following
    links[node, NEXT] = 0
    links[node, PREVIOUS] = 0


@inner
def push_front(links: Links, anchor: int, node: int) -> None:
    """Move the node from wherever it is to just after the anchor."""
    unlink(links, node)
    following = after(links, anchor)
    links[anchor, NEXT] = node - anchor
    links[node, PREVIOUS] = anchor - node
    links[node, NEXT] = following - node
    links[following, PREVIOUS] = node - following


@inner
def push_back(links: Links, anchor: int, node: int) -> None:
    """Move the node from wherever it is to the end of the anchor's list."""
    unlink(links, node)  # It may be the last member itself.
    last = anchor + links[anchor, PREVIOUS]
    push_front(links, last, node)
