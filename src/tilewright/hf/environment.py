"""`enable` for programs that do not call it themselves, with its arguments in an environment variable."""

import os
import warnings
from typing import Any

from tilewright.hf.models import Settings, enable

VARIABLE = "TILEWRIGHT_ENABLE"
TRUTHS = {"true": True, "1": True, "false": False, "0": False}

_refusals: set[str] = set()


def settings() -> dict[str, bool]:
    found = {}
    for item in filter(str.strip, os.environ.get(VARIABLE, "").split(",")):
        name, _, value = (x.strip() for x in item.lower().partition("="))
        if name not in Settings._fields or value not in TRUTHS:
            raise ValueError(
                f"{VARIABLE} takes NAME=true or NAME=false for {', '.join(Settings._fields)}, got {item!r}"
            )
        found[name] = TRUTHS[value]
    return found


def enable_or_warn(model_or_trainer: Any) -> None:
    given = settings()
    try:
        enable(model_or_trainer, **given)
    except ValueError as refusal:
        if (reason := str(refusal)) not in _refusals:
            _refusals.add(reason)
            warnings.warn(f"tilewright leaves a model as it is: {reason}", stacklevel=3)
