"""The one reference that an index is."""

from collections.abc import Callable
from typing import TypeVar

from ivfkit._core.locks import Turns
from ivfkit.index.state import IndexState

Outcome = TypeVar("Outcome")
Prepare = Callable[[IndexState], tuple[IndexState, Outcome]]


class Root:
    """Readers take `state` and need no lock. A writer prepares the next state, and then replaces it in one step."""

    def __init__(self, state: IndexState) -> None:
        self.state = state
        self._turns = Turns()
        self._was_cut_short = False

    def change(self, prepare: Prepare[Outcome]) -> Outcome:
        return self._turns.take(self._change, prepare)

    def _change(self, prepare: Prepare[Outcome]) -> Outcome:
        backend = self.state.storage.partition.backend
        with backend.activate():
            if self._was_cut_short:  # Work that it queued could still be writing where this change will.
                backend.drain()
            self._was_cut_short = True
            state, outcome = prepare(self.state)
        self.state, self._was_cut_short = state, False
        return outcome
