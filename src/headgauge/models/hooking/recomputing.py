"""Keeps an edit with the forward passes that it was made in, under gradient checkpointing.

Checkpointing runs parts of a forward pass again during `backward()`, which may be called before or
after the edit's block has ended. The gradient is right only if each part is computed again as it
was computed first. Autograd numbers its nodes as it makes them, which tells the two kinds apart.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.models.hooking.patching import tensors_in


class EditedPasses:
    """Knows which forward passes ran while one block of edits was open."""

    def __init__(self) -> None:
        self._first_node = torch.autograd._get_sequence_nr()
        self._end_node = math.inf
        self._threads = {threading.get_ident()}
        self._is_in_force = False

    def only_in_these(self, change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Returns `change` as a function that does nothing when any other pass is computed."""
        return lambda tensor: change(tensor) if self._is_running() else tensor

    @contextmanager
    def running(
        self, in_force: Callable[[], AbstractContextManager[None]], around: Iterable[nn.Module]
    ) -> Iterator[None]:
        """Holds `in_force()` open, and again in any later backward pass through the same results.

        The outputs of the modules `around` the edited ones tell of such a pass.
        """

        @contextmanager
        def held() -> Iterator[None]:
            self._is_in_force = True
            try:
                with in_force():
                    yield
            finally:
                self._is_in_force = False

        def hold_until_backward_ends(_gradient: Tensor) -> None:
            if not self._is_in_force:
                stack = ExitStack()
                stack.enter_context(held())
                # After an error autograd drops the callback, and that closes the stack too.
                torch.autograd.Variable._execution_engine.queue_callback(stack.close)

        def watch_output(_module: nn.Module, _args: Any, output: Any) -> None:
            for tensor in tensors_in(output) if torch.is_grad_enabled() else ():
                if tensor.grad_fn is not None:
                    tensor.register_hook(hold_until_backward_ends)

        try:
            with held(), ExitStack() as hooks:
                for module in around:
                    hooks.enter_context(module.register_forward_hook(watch_output))
                yield
        finally:
            self._end_node = torch.autograd._get_sequence_nr()

    def _is_running(self) -> bool:
        node = torch._C._current_autograd_node()  # It is None outside a backward pass.
        if node is None:
            self._threads.add(threading.get_ident())
            return self._end_node == math.inf
        # Each thread numbers its own nodes, so with several, as in DataParallel, all passes count.
        return len(self._threads) > 1 or self._first_node <= node._sequence_nr() < self._end_node
