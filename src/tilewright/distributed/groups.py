"""Process groups, and the check that their ranks agree. Unchecked, a collective on unequal sizes hangs."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.runtime.torch_compat import assert_on_device

if TYPE_CHECKING or dist.is_available():
    Group = dist.ProcessGroup
else:  # some builds of PyTorch have no torch.distributed
    Group = object

DESCRIPTION_BYTES = 512

_checked: set[str] = set()


def resolve(group: Group | None) -> Group:
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("tilewright.distributed needs a process group: call torch.distributed.init_process_group")
    found = dist.group.WORLD if group is None else group
    if not isinstance(found, Group):
        hint = " (new_group returns an integer on the ranks that it leaves out)" if isinstance(found, int) else ""
        raise TypeError(f"group must be a ProcessGroup that this rank is in, got {type(found).__name__}{hint}")
    return found


def describe(**facts: Any) -> str:
    def word(fact: Any) -> str:
        return f"{list(fact.shape)} {fact.dtype}" if isinstance(fact, Tensor) else str(fact)

    return ", ".join(f"{name} {word(fact)}" for name, fact in facts.items() if fact is not None).replace("torch.", "")


def gather(group: Group, x: Tensor) -> Tensor:
    """Every rank's `x`, stacked."""
    everyone = x.new_empty(group.size(), *x.shape)
    dist.all_gather(list(everyone), x.contiguous(), group)
    return everyone


def _encoded(description: str, device: torch.device) -> Tensor:
    text = bytearray(description.encode()[:DESCRIPTION_BYTES].ljust(DESCRIPTION_BYTES))
    return torch.frombuffer(text, dtype=torch.int32).to(device, non_blocking=True)


def _compare(operation: str, encoded: Tensor) -> None:
    ranks: dict[str, list[int]] = {}
    for rank, words in enumerate(encoded):
        ranks.setdefault(bytes(words.view(torch.uint8).tolist()).decode(errors="ignore").rstrip(), []).append(rank)
    if len(ranks) > 1:
        versions = "".join(f"\n  ranks {numbers}: {description}" for description, numbers in ranks.items())
        raise ValueError(f"every rank must give tilewright.distributed.{operation} equal sizes and options:{versions}")


def agree(operation: str, group: Group, device: torch.device, description: str) -> None:
    """Raise on every rank unless all give the same description.

    Reading the answer waits for a GPU. So after a group's first call the GPU compares, and stops with an assertion.
    """
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    everyone = gather(group, _encoded(description, device))
    if device.type == "cpu" or group.group_name not in _checked or os.environ.get("TILEWRIGHT_CHECK") == "1":
        _compare(operation, everyone.cpu())
        _checked.add(group.group_name)
    else:
        message = f"the ranks gave tilewright.distributed.{operation} unequal sizes; TILEWRIGHT_CHECK=1 shows them"
        assert_on_device((everyone == everyone[0]).all(), message)


def agree_and_share(operation: str, group: Group, description: str, numbers: Tensor) -> list[list[int]]:
    """`agree`, and every rank's int32 `numbers`, in one read."""
    everyone = gather(group, torch.cat([_encoded(description, numbers.device), numbers])).cpu()
    _compare(operation, everyone[:, : DESCRIPTION_BYTES // 4])
    return everyone[:, DESCRIPTION_BYTES // 4 :].tolist()


class Transfers:
    """Communication that has been started, with the tensors that it still uses."""

    def __init__(self) -> None:
        self._pending: list[tuple[Sequence[Any], Any]] = []

    def add(self, works: Sequence[Any], *tensors: Tensor) -> None:
        self._pending.append((works, tensors))

    def finish(self) -> None:
        while self._pending:
            for work in self._pending.pop(0)[0]:
                work.wait()
