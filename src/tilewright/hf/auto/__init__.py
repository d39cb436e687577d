"""Once this is imported, each Transformers model is enabled as it is built, and each trainer as it starts to train.

`TILEWRIGHT_ENABLE` holds `enable`'s arguments, such as `logits=false,fp8=true`. A model that `enable` refuses runs as
stock, with one warning. `python -m tilewright.hf.auto` does the same for a program that you cannot change.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from transformers.modeling_utils import PreTrainedModel

from tilewright.hf.environment import enable_or_warn, settings


class _Building(threading.local):
    is_nested = False


_building = _Building()


def _enabling(build: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that builds a model, so that it also enables it.

    Only the outermost call counts: a model builds its parts, and `from_pretrained` changes what it has built.
    """

    @functools.wraps(build)
    def enabling(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _building.is_nested:
            return build(first, *args, **kwargs)
        _building.is_nested = True
        try:
            returned = build(first, *args, **kwargs)
        finally:
            _building.is_nested = False
        enable_or_warn(first if returned is None else returned[0] if isinstance(returned, tuple) else returned)
        _watch_trainers()
        return returned

    return enabling


@functools.cache
def _watch_class(kind: Any) -> None:
    kind.__init__ = _enabling(kind.__init__)


def _new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    _watch_class(kind)
    return object.__new__(kind)


@functools.cache
def _watch_trainers() -> None:
    """Makes each trainer enable itself as it starts.

    This waits for the first model, since this module may be imported in the middle of what `Trainer` imports.
    """
    from transformers import Trainer

    train = Trainer.train

    @functools.wraps(train)
    def enable_and_train(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, PreTrainedModel) for x in trainer.model.modules()):
            enable_or_warn(trainer)
        return train(trainer, *args, **kwargs)

    Trainer.train = enable_and_train


settings()  # A misspelt variable stops the program at once.
PreTrainedModel.__new__ = staticmethod(_new)
for _name in ("from_pretrained", "_from_config"):
    setattr(PreTrainedModel, _name, classmethod(_enabling(vars(PreTrainedModel)[_name].__func__)))
