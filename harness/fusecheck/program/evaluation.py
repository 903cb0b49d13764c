"""Telling whether a program is evaluating the model that it trains."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..common.patches import Patches, returns


class Evaluation:
    """Tells if the program is evaluating: all modules that learn are then in evaluation mode."""

    def __init__(self, patches: Patches) -> None:
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._in_training: Callable[[], Any] = returns(None)
        self._in_evaluation: list[Callable[[], Any]] = []
        """One module in training, or else all that learn.

        Checking these spares most calls a search.
        """
        self._calls_to_skip = 0
        hook = nn.modules.module.register_module_parameter_registration_hook(self._register)
        patches.callback(hook.remove)

    def _register(self, module: Any, name: str, parameter: Any) -> None:
        if not torch.compiler.is_compiling():  # Dynamo cannot trace a weak reference.
            self._modules[id(module)] = module

    def __call__(self) -> bool:
        if (module := self._in_training()) is not None and module.training and _learns(module):
            return False
        self._in_training = returns(None)
        if self._in_evaluation and not any(
            getattr(x(), "training", True) for x in self._in_evaluation
        ):
            return True
        self._in_evaluation, self._calls_to_skip = [], self._calls_to_skip - 1
        if self._calls_to_skip > 0:
            return False
        learning = [module for module in list(self._modules.values()) if _learns(module)]
        if training := [module for module in learning if module.training]:
            self._in_training = weakref.ref(training[0])
        elif learning:
            self._in_evaluation = [*map(weakref.ref, learning)]
        else:  # A frozen model seldom starts to learn.
            self._calls_to_skip = len(self._modules)
        return bool(learning) and not training


def _learns(module: Any) -> bool:
    return any(x is not None and x.requires_grad for x in module._parameters.values())
