"""Transformers' `Trainer` and TRL's trainers: which models they hold, and how their losses reach our kernels.

As with modules, only a library's unmodified code is ever replaced, and only on the one trainer.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from tilewright.hf import untuned
from tilewright.hf.origin import comes_from
from tilewright.hf.switch import calling, has_users_hooks
from tilewright.hf.trainers import distillation, scoring, stalls

SHARING = ("DPOTrainer", "GRPOTrainer")  # Their batches repeat each prompt.


def is_trainer(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def is_trls(trainer: object, *names: str) -> bool:
    """Whether it is one of TRL's trainers, or with `names` one of those."""
    return any(x.__module__.startswith("trl.") and (not names or x.__name__ in names) for x in type(trainer).__mro__)


def models_of(trainer: Any) -> list[Module]:
    """The policy comes first. A reward model is left alone, so that its rewards stay what they were."""
    held = [getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")]
    held += getattr(trainer, "teacher_models", {}).values()
    return list(dict.fromkeys(x for x in held if isinstance(x, Module)))


def reads_only_the_loss(trainer: Any) -> bool:
    """Whether it takes the loss that the model works out, and nobody else sees the model's results."""
    is_stock = comes_from(trainer.compute_loss, "transformers") or _is_ours(trainer.compute_loss)
    return (
        is_stock
        and not _has_own_loss(trainer)
        and not has_users_hooks(trainer.model)
        and not untuned.is_untuned(trainer.args.device)
    )


def _has_own_loss(trainer: Any) -> bool:
    return callable(trainer.compute_loss_func) or trainer.label_smoother is not None


def attach(trainer: Any, models: list[Any], enable_new_model: Callable[[Module], Module]) -> None:
    """Overrides the trainer's methods. Its Transformers `models` must be enabled already."""
    _override(trainer, "call_model_init", functools.partial(_call_model_init, enable_new_model))
    if is_trls(trainer, "DistillationTrainer"):
        for name, function in distillation.overrides(trainer, models).items():
            _override(trainer, name, function)
    elif is_trls(trainer) and not (is_trls(trainer, "SFTTrainer") and _has_own_loss(trainer)):
        for model in models:
            scoring.attach(model)
    if comes_from(trainer.floating_point_ops, "transformers"):
        _override(trainer, "floating_point_ops", functools.partial(stalls.floating_point_ops, {}))
    _override(trainer, "training_step", stalls.training_step)
    if is_trls(trainer, "DPOTrainer") and hasattr(trainer, "_compute_loss"):
        _override(trainer, "_compute_loss", stalls.compute_loss)
    if comes_from(trainer.compute_loss, "transformers") and comes_from(trainer.prediction_step, "transformers"):
        _override(trainer, "compute_loss", _compute_loss)
        _override(trainer, "prediction_step", _prediction_step)


def detach(trainer: Any) -> None:
    for name in [name for name, x in vars(trainer).items() if _is_ours(x)]:
        del vars(trainer)[name]


class _Override(functools.partial[Any]):
    """Hides a method of one trainer's class."""


def _is_ours(value: object) -> bool:
    return isinstance(value, _Override)


def _override(trainer: Any, name: str, function: Callable[..., Any]) -> None:
    vars(trainer).setdefault(name, _Override(function, trainer))


def _call_model_init(enable: Callable[[Module], Module], trainer: Any, *args: Any, **kwargs: Any) -> Module:
    return enable(type(trainer).call_model_init(trainer, *args, **kwargs))


def _compute_loss(trainer: Any, model: Module, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
    compute = functools.partial(type(trainer).compute_loss, trainer, model, inputs, return_outputs, **kwargs)
    if return_outputs or not comes_from(type(trainer).compute_loss, "transformers"):
        return compute()
    with calling(needs_only_loss=reads_only_the_loss(trainer)):
        return compute()


def _prediction_step(
    trainer: Any, model: Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
) -> Any:
    with calling(needs_only_loss=prediction_loss_only and reads_only_the_loss(trainer)):
        return type(trainer).prediction_step(trainer, model, inputs, prediction_loss_only, *args, **kwargs)
