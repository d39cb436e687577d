"""The plugin for Axolotl. Its configuration names it as `plugins: [tilewright.hf.axolotl.Plugin]`."""

from typing import Any

from axolotl.integrations.base import BasePlugin

from tilewright.hf.environment import enable_or_warn


class Plugin(BasePlugin):  # type: ignore[misc]
    """Enables the trainer and its models, with the arguments in `TILEWRIGHT_ENABLE`."""

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        enable_or_warn(trainer)
