"""Noticing when the layers, optimisers and Variables that a trace used are no longer as it found them."""

import operator
from collections.abc import Iterable
from typing import Any

from minidl.core.graph import Revision, Watched


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else container


class Guards:
    def __init__(self, watched: Iterable[Watched]) -> None:
        self._fingerprints = [(thing, thing._fingerprint()) for thing in watched]
        self._remember()

    def _remember(self) -> None:
        self._revision = Revision.count
        containers = [container for thing, _ in self._fingerprints for container in thing._containers()]
        self._containers = [(container, list(_contents(container))) for container in containers]

    def hold(self) -> bool:
        """Cheap in the usual case, in which nothing at all has changed since the last call."""
        if self._revision == Revision.count and all(
            len(now := _contents(container)) == len(before) and all(map(operator.is_, now, before))
            for container, before in self._containers
        ):
            return True
        if self.change() is not None:
            return False
        self._remember()
        return True

    def change(self) -> str | None:
        """What has changed, if anything."""
        for thing, fingerprint in self._fingerprints:
            if thing._fingerprint() != fingerprint:
                return (
                    f"a {type(thing).__name__} that it uses has changed (its mode, an attribute, a child or its device)"
                )
        return None
