"""`BlockLayout`: which blocks of a matrix exist."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewright.core.checks import integer
from tilewright.core.functions.evaluation import Evaluation
from tilewright.core.functions.program import out_of_range
from tilewright.core.functions.scalar import Captured
from tilewright.core.functions.tracing import traced_mask
from tilewright.runtime.torch_compat import constant_when_compiled, is_traced, never_compiled, unobserved, version_of

T = TypeVar("T")
BLOCKS = (16, 32, 64, 128)
MOST_ELEMENTS = 2**22  # No more of a mask's elements than this are worked out at once.
SHADES = "·░▒▓█"
DRAWN_SIDE, DRAWN_HEADS = 64, 4


class BlockLayout:
    """The blocks that a block-sparse matrix keeps.

    Its *values* are `[B, nnz, block, block]`, ordered by head, then block row, then block column. A layout copies
    `keep`. Making one from a GPU's tensor reads nothing on the host.

    Args:
        keep: Boolean or 0/1, as `[R, C]`, `[H, R, C]` or, for attention only, `[B, H, R, C]`.
        block: A block's side: 16, 32, 64 or 128.
    """

    def __init__(self, keep: Tensor, block: int) -> None:
        if not isinstance(keep, Tensor):
            raise TypeError(f"keep must be a tensor, got {type(keep).__name__}")
        if not 2 <= keep.ndim <= 4:
            raise ValueError(f"keep must have shape [R, C], [H, R, C] or [B, H, R, C], got {list(keep.shape)}")
        if (block := integer("block", block)) not in BLOCKS:
            raise ValueError(f"block must be 16, 32, 64 or 128, got {block!r}")
        with _for_training_too():
            self._keep = keep.detach().to(torch.bool, copy=True, memory_format=torch.contiguous_format)
        self._block, self._version = block, -1
        self._nnz: int | None = None
        self._derived: dict[tuple[str, torch.device], Any] = {}
        on_host = keep.is_cpu and not torch.compiler.is_compiling()
        if on_host and self.nnz and keep.dtype != torch.bool and _count(keep == 1) != self.nnz:
            raise ValueError(f"keep must hold only 0 and 1, got {keep[(keep != 1) & self._keep][0].item()}")

    @staticmethod
    @never_compiled
    def from_mask_mod(
        mask_mod: Callable[..., Tensor],
        queries: int,
        keys: int,
        block: int = 128,
        *,
        batch: int = 1,
        heads: int = 1,
        device: torch.device | str | int | None = None,
    ) -> "BlockLayout":
        """The `[batch, heads, R, C]` blocks in which `mask_mod(b, h, i, j)` is ever true. Pass attention both.

        It is made on `device`, where the function's tensors must be, and a few rows at a time.
        """
        sizes = [
            integer(name, x)
            for name, x in zip(("batch", "heads", "queries", "keys"), (batch, heads, queries, keys), strict=True)
        ]
        if min(sizes) < 0:
            raise ValueError(f"batch, heads, queries and keys cannot be negative, got {sizes}")
        block = BlockLayout(torch.empty(0, 0), block).block
        keep = torch.zeros(*sizes[:2], -(-queries // block), -(-keys // block), dtype=torch.bool, device=device)
        program = traced_mask(mask_mod, captured := Captured(keep.device, sizes))
        b, h, i, j = (torch.arange(size, device=device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(sizes))
        used = program.operations_in(program.value)
        lanes = (batch if "batch" in used else 1) * (heads if "head" in used else 1)
        step = max(MOST_ELEMENTS // max(lanes * keys * block, 1), 1)
        for first in range(0, keep.shape[2] if keep.numel() else 0, step):
            inputs = {"batch": b, "head": h, "query": i[first * block : (first + step) * block], "key": j}
            run = Evaluation(program, inputs, captured.tensors, captured.numbers)
            if program.fault is not None and run(program.fault).any():
                raise out_of_range("mask_mod")
            seen = run(program.value)
            seen = seen.expand(*seen.shape[:-2], len(inputs["query"]), keys)
            seen = torch.nn.functional.pad(seen, (0, -keys % block, 0, -seen.shape[-2] % block))
            keep[:, :, first : first + step] = (
                seen.unflatten(-1, (-1, block)).any(-1).unflatten(-2, (-1, block)).any(-2)
            )
        return BlockLayout(keep, block)

    def for_heads(self, heads: int, device: torch.device) -> "BlockLayout":
        """A layout of one head, repeated. Any other is returned as it is."""
        keep = self.by_head(device)
        if keep.shape[0] != 1 or heads == 1:
            return self

        def repeat() -> BlockLayout:
            repeated = BlockLayout(keep.expand(heads, -1, -1), self._block)
            repeated._nnz = self.nnz * heads
            return repeated

        return self.derived(f"{heads} heads", device, repeat) or repeat()

    def _follow_changes(self) -> None:
        """Whatever was worked out from `keep` is dropped if that has been written to."""
        if (
            not torch.compiler.is_compiling()
            and not self._keep.is_inference()
            and self._version != version_of(self._keep)
        ):
            self._version = version_of(self._keep)
            self._nnz = None
            self._derived = {}

    def derived(self, name: str, device: torch.device, make: Callable[[], T]) -> T | None:
        """What `make` works out from `keep` on a device, made once and then safe on any stream.

        It is `None` under tracing, and during a CUDA graph's capture if it has not been made before.
        """
        if torch.compiler.is_compiling() or device.type == "meta":
            return None
        self._follow_changes()
        if (name, device) not in self._derived:
            if is_traced() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                return None
            with _for_training_too(), unobserved():
                made = make()
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            self._derived[name, device] = made
        return self._derived[name, device]

    @property
    def keep(self) -> Tensor:
        return self._keep

    @property
    def block(self) -> int:
        return self._block

    @property
    def nnz(self) -> int:
        """The kept blocks of all heads. On a GPU, the first use waits for it."""
        self._follow_changes()
        if self._nnz is None:
            self._nnz = _count(self._keep)
        return self._nnz

    @property
    def density(self) -> float:
        return self.nnz / max(self._keep.numel(), 1)

    def keep_on(self, device: torch.device) -> Tensor:
        """`keep`, copied to each device once."""
        if device == self._keep.device:
            return self._keep
        kept = self.derived("copy", device, lambda: self._keep.to(device))
        return self._keep.to(device) if kept is None else kept

    def to(self, device: torch.device | str | int) -> "BlockLayout":
        keep = self._keep.to(device)
        return self if keep is self._keep else BlockLayout(keep, self._block)

    def by_head(self, device: torch.device) -> Tensor:
        """`keep` as `[H, R, C]`, which is what the operations on values take."""
        if self._keep.ndim == 4 and self._keep.shape[0] != 1:
            raise ValueError(
                f"a layout with a batch axis serves attention only, and this one is {list(self._keep.shape)}"
            )
        keep = self.keep_on(device)
        return keep[0] if keep.ndim == 4 else keep if keep.ndim == 3 else keep.unsqueeze(0)

    def pack(self, dense: Tensor) -> Tensor:
        """The kept blocks of `[B, H, R * block, C * block]`, as values."""
        keep = self.by_head(dense.device)
        side = self._block
        heads, rows, columns = keep.shape
        if dense.ndim != 4 or dense.shape[1:] != (heads, rows * side, columns * side):
            raise self.misfit("dense", dense, f"[B, {heads}, {rows * side}, {columns * side}]")
        blocks = dense.unflatten(3, (columns, side)).unflatten(2, (rows, side)).transpose(3, 4)
        return blocks[:, *torch.nonzero_static(keep, size=self.nnz).unbind(1)]

    def unpack(self, values: Tensor) -> Tensor:
        """The dense matrix, with zeros where no block is kept."""
        self.check_values(values)
        keep = self.by_head(values.device)
        side = self._block
        blocks = values.new_zeros(values.shape[0], *keep.shape, side, side)
        head, row, column = torch.nonzero_static(keep, size=self.nnz).unbind(1)
        blocks[:, head, row, column] = values
        return blocks.transpose(3, 4).flatten(4, 5).flatten(2, 3)

    def check_values(self, values: Tensor) -> None:
        if values.ndim != 4 or values.shape[1:] != (self.nnz, self._block, self._block):
            raise self.misfit("values", values, f"[B, {self.nnz}, {self._block}, {self._block}]")

    def misfit(self, name: str, tensor: Tensor, needed: str) -> ValueError:
        own = f"a layout of shape {list(self._keep.shape)} with blocks of {self._block}"
        return ValueError(f"{own} needs {name} to be {needed}, got {list(tensor.shape)}")

    def plot(self, axes: Any = None) -> Any:
        """Draw each head with Matplotlib, or only the first one on `axes`, and return the figure."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("BlockLayout.plot needs Matplotlib: pip install 'tilewright[plot]'") from error
        heads = self._heads()[: 16 if axes is None else 1]
        panels = [axes]
        if axes is None:
            across = min(len(heads), 4)
            down = -(-len(heads) // across)
            panels = list(
                pyplot.subplots(down, across, figsize=(3 * across, 3 * down), squeeze=False, layout="constrained")[
                    1
                ].flat
            )
        for index, panel in enumerate(panels):
            panel.set_visible(index < len(heads))
            if index < len(heads):
                panel.imshow(heads[index].numpy(), cmap="Blues", vmin=-0.05, vmax=1.2, interpolation="nearest")
                panel.set(title=f"head {index}" if len(heads) > 1 else "", xlabel="key block", ylabel="query block")
        return panels[0].figure

    def _heads(self) -> Tensor:
        return self._keep[None].flatten(0, -3).cpu()

    def __repr__(self) -> str:
        kept = f"nnz={self.nnz}, density={self.density:.1%}"
        return f"BlockLayout(shape={list(self._keep.shape)}, block={self._block}, {kept})"

    def __str__(self) -> str:
        """The first few heads. Where a character stands for several blocks, its shade is the share that is kept."""
        lines, heads = [repr(self)], self._heads()
        step = max(-(-max(heads.shape[1:]) // DRAWN_SIDE), 1)
        for index, head in enumerate(heads[:DRAWN_HEADS] if heads.numel() else ()):
            share = torch.nn.functional.avg_pool2d(head[None].float(), step, ceil_mode=True)[0]
            shades = torch.where(share == 1, 4, (share * 3).ceil()).int().tolist()
            lines += [f"head {index}"] * (len(heads) > 1) + ["".join(SHADES[shade] for shade in row) for row in shades]
        return "\n".join(lines + [f"and {len(heads) - DRAWN_HEADS} more heads"] * (len(heads) > DRAWN_HEADS))

    def __getstate__(self) -> dict[str, Any]:
        return {"version": 1, "keep": self._keep, "block": self._block}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != 1:
            raise ValueError(f"this layout was saved in format {state.get('version')!r}, and this release reads 1")
        BlockLayout.__init__(self, state["keep"], state["block"])


BlockLayout.__module__ = "tilewright"  # pickles name the public path, which will not move
torch.serialization.add_safe_globals([BlockLayout])


@constant_when_compiled
def _count(keep: Tensor) -> int:
    with unobserved():
        return int(keep.count_nonzero())


def _for_training_too() -> contextlib.AbstractContextManager[Any]:
    """A tensor made under `inference_mode` could never be kept for a backward pass."""
    needed = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if needed else contextlib.nullcontext()


def check_layout(layout: object) -> None:
    if not isinstance(layout, BlockLayout):
        raise TypeError(f"layout must be a tilewright.BlockLayout, got {type(layout).__name__}")
