"""What a trainer would do on the host in each step while the GPU has nothing to do. None of this changes a result.

Each public function takes the place of one of the trainer's methods, and runs that method.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf import adapters
from tilewright.hf.findings import remembered
from tilewright.hf.functions import shadowed, with_globals
from tilewright.hf.origin import comes_from
from tilewright.hf.switch import basis_of, part_of
from tilewright.hf.unchanged import inside
from tilewright.runtime.readback import Readback
from tilewright.runtime.torch_compat import version_of, without_overrides

DISABLED = "_disable_adapters"


def floating_point_ops(known: dict[str, Any], trainer: Any, inputs: Any) -> int:
    """Transformers counts the parameters anew in each step. Once for each run will do."""
    name = getattr(trainer.model, "main_input_name", "input_ids")
    tokens = inputs.get(name) if isinstance(inputs, Mapping) else None
    if not isinstance(tokens, Tensor) or not tokens.numel():
        return int(type(trainer).floating_point_ops(trainer, inputs))
    if known.get("run") is not trainer.state:
        known.update(run=trainer.state, each=type(trainer).floating_point_ops(trainer, inputs) // tokens.numel())
    return int(known["each"] * tokens.numel())


def training_step(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Transformers asks whether the loss is finite before it goes on to the optimizer, and so would wait for the whole
    backward pass. A copy from before that pass answers at once."""
    stock, seen = trainer.accelerator.backward, list[tuple[Tensor, int, Readback]]()

    def backward(loss: Any, **options: Any) -> Any:
        if type(loss) is Tensor and loss.numel() == 1:
            seen[:] = [(loss.detach(), version_of(loss), Readback(loss))]
        return stock(loss, **options)

    with shadowed(trainer.accelerator, "backward", backward):
        loss = type(trainer).training_step(trainer, *args, **kwargs)
    for given, version, copy in seen if type(loss) is Tensor else ():
        if loss.data_ptr() == given.data_ptr() and loss.shape == given.shape and version_of(given) == version:
            loss = loss.as_subclass(_CopiedLoss)
            loss.copy = copy
    return loss


class _CopiedLoss(Tensor):
    copy: Readback | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.isnan, torch.isinf) and args and args[0].copy is not None:
            return function(args[0].copy.on_host())
        with without_overrides():
            return function(*args, **kwargs or {})


def compute_loss(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Around its reference's pass, TRL has every module visited ten times. Most of that can be spared."""
    method = type(trainer)._compute_loss
    exchanged = {name: functools.partial(ours, x) for name, ours in _LEANER.items() if (x := _trls(method, name))}
    return (with_globals(method, exchanged) if exchanged else method)(trainer, *args, **kwargs)


def _trls(method: Any, name: str) -> Any:
    """The context manager of this name, if the method uses it and both are TRL's own."""
    if not comes_from(method, "trl") or name not in method.__code__.co_names:
        return None
    found = method.__globals__.get(name)
    return found if comes_from(getattr(found, "__wrapped__", found), "trl") else None


def _without_checkpointing(theirs: Callable[..., Any], model: Any, settings: Any = None) -> Any:
    """Takes the place of TRL's `disable_gradient_checkpointing`.

    Without gradients, checkpointing does nothing, except that its reentrant kind warns.
    """
    is_silent = settings is None or settings.get("use_reentrant") is False
    return contextlib.nullcontext() if is_silent and not torch.is_grad_enabled() else theirs(model, settings)


def _using_adapter(theirs: Callable[..., Any], model: Any, adapter_name: str | None) -> Any:
    """Takes the place of TRL's `use_adapter`.

    Without gradients, all that matters of turning plain LoRA off is each layer's flag.
    """
    is_plain = all(x.peft_type == "LORA" and x.bias == "none" for x in model.peft_config.values())
    base = model.get_base_model().base_model
    if adapter_name is None and is_plain and not torch.is_grad_enabled() and part_of(base) is not None:
        basis_of(base)
        within = remembered(base, "adapted layers", lambda: _adapted(inside(base)))
        layers = within + _adapted(x for _, x in model.named_modules({base}))
        if all(adapters.is_lora(x) and getattr(x, DISABLED, None) is False and not x.merged for x in layers):
            return _disabled(layers)
    return theirs(model, adapter_name)


def _adapted(modules: Iterable[Module]) -> list[Module]:
    """The layers among these that PEFT would turn off."""
    kinds = sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer, sys.modules["peft.utils"].AuxiliaryTrainingWrapper
    return [x for x in modules if isinstance(x, kinds)]


@contextlib.contextmanager
def _disabled(layers: list[Module]) -> Iterator[None]:
    try:
        for layer in layers:
            vars(layer)[DISABLED] = True
        yield
    finally:
        for layer in layers:
            vars(layer)[DISABLED] = False


_LEANER = {"disable_gradient_checkpointing": _without_checkpointing, "use_adapter": _using_adapter}
