"""Which step a program is in, counted from 0, as its own loop would count."""

from __future__ import annotations


class Steps:
    """A step ends with its optimizers' updates.

    A program that has no optimizer ends one with each backward pass, and one that has neither with
    each call of its model.
    """

    def __init__(self) -> None:
        self.current = 0
        self._has_optimizer = self._has_backward = self._backward_is_done = False
        self._rounds = 0
        # The optimizers that have stepped in this round, and in the one before.
        self._stepped: set[int] = set()
        self._expected: set[int] = set()

    @property
    def begun(self) -> int:
        """How many steps there have been, once the program is over."""
        return self._rounds + 1 if self._stepped else self.current + 1

    def optimizer_made(self) -> None:
        if not self._has_optimizer:
            self._has_optimizer, self.current = True, 0

    def model_called(self, earlier_calls: int) -> None:
        self.loss_given()
        if not (self._has_optimizer or self._has_backward):
            self.current = max(self.current, earlier_calls)

    def loss_given(self) -> None:
        if self._backward_is_done and not self._has_optimizer:
            self.current += 1
        self._backward_is_done = False

    def backward_ended(self) -> None:
        if not (self._has_backward or self._has_optimizer):
            self.current = 0
        self._has_backward = self._backward_is_done = True

    def optimizer_entered(self, optimizer: object) -> None:
        self.optimizer_made()
        if id(optimizer) in self._stepped:
            self._rounds += 1
            self._expected, self._stepped = self._stepped, set()
        self._stepped.add(id(optimizer))
        self.current = self._rounds

    def optimizer_left(self) -> None:
        if self._stepped >= self._expected:
            self.current = self._rounds + 1
