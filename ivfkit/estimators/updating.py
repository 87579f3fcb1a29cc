"""A fit that happens whole or not at all."""

from collections.abc import Callable


def updated[Estimator](estimator: Estimator, update: Callable[[Estimator], None]) -> Estimator:
    """Works on a copy and then takes its attributes in one step, so that a failure changes nothing."""
    draft = object.__new__(type(estimator))
    vars(draft).update(vars(estimator))
    update(draft)
    estimator.__dict__ = vars(draft)
    return estimator
