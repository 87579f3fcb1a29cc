"""The one reference that an index is."""

from collections.abc import Callable

from ivfkit._core.locks import Turns
from ivfkit.index.state import IndexState

type Prepare[Outcome] = Callable[[IndexState], tuple[IndexState, Outcome]]


class Root:
    """Readers take `state` and need no lock. A writer prepares the next state, and then replaces it in one step."""

    def __init__(self, state: IndexState) -> None:
        self.state = state
        self._turns = Turns()
        self._was_cut_short = False

    def change[Outcome](self, prepare: Prepare[Outcome]) -> Outcome:
        return self._in_turn(self._change, prepare)

    def _in_turn[Outcome](self, work: Callable[..., Outcome], *arguments: object) -> Outcome:
        return self._turns.take(self._on_device, work, *arguments)

    def _on_device[Outcome](self, work: Callable[..., Outcome], *arguments: object) -> Outcome:
        backend = self.state.storage.partition.backend
        with backend.activate():
            if self._was_cut_short:
                backend.drain()  # Work that it queued could still be writing where this change will.
                self._recover()
            self._was_cut_short = True
            outcome = work(*arguments)
        self._was_cut_short = False
        return outcome

    def _change[Outcome](self, prepare: Prepare[Outcome]) -> Outcome:
        state, outcome = prepare(self.state)
        state.storage.partition.backend.finish()
        self.state = state
        return outcome

    def _recover(self) -> None:
        """Before the first change after one that failed."""

    def refresh(self) -> None:
        """Only an opened index has anything to read."""

    def compact(self) -> None:
        self.change(lambda state: (state.compacted(), None))

    def close(self) -> None:
        """Only a folder's writer has anything to finish."""


class ClosedRoot(Root):
    def __init__(self) -> None:
        self._turns = Turns()

    @property
    def state(self) -> IndexState:  # type: ignore[override]
        raise ValueError("the index is closed")

    def refresh(self) -> None:
        self.compact()
