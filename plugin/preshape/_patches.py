"""Attribute replacements that can be undone."""

from __future__ import annotations

from typing import Any

_ABSENT = object()


class Patches:
    """Also a context manager, which undoes them on exit."""

    def __init__(self) -> None:
        self._saved: list[tuple[Any, str, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._saved.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def update(self, owner: Any, values: dict[str, Any]) -> None:
        """For an instance, with no setter among the names."""
        fields = vars(owner)
        self._saved += [(owner, name, fields.get(name, _ABSENT)) for name in values]
        fields.update(values)

    def undo(self) -> None:
        while self._saved:
            owner, name, value = self._saved.pop()
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
