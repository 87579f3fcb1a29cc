"""A cached attribute that takes no lock."""

from collections.abc import Callable


class cached[Owner, Value]:  # noqa: N801 (a decorator)
    """Two threads may both compute the value. Unlike with `cached_property`, both then get the first to be finished."""

    def __init__(self, compute: Callable[[Owner], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: Owner, kind: type | None = None) -> Value:
        if owner is None:
            return self  # type: ignore[return-value]
        value: Value = vars(owner).setdefault(self._compute.__name__, self._compute(owner))
        return value
