"""Every call into PyTorch's private interfaces."""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

_C = torch._C
_ORDINARY = (Tensor, torch.nn.Parameter)
_SDPA = _C._nn.scaled_dot_product_attention

any_autocast: Callable[[], bool] = getattr(_C, "_is_any_autocast_enabled", lambda: True)
keep_gpu_busy = torch.cuda._sleep  # for a number of cycles
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")  # of each module
REPLICATE = "_replicate_for_data_parallel"  # the method that `DataParallel` copies a module with
HigherOrderOperator, without_overrides = torch._ops.HigherOrderOperator, _C.DisableTorchFunctionSubclass
dict_version: Callable[[dict[Any, Any]], int] = _C._dynamo.guards.dict_version  # It differs after any change.
assert_on_device = torch._assert_async
is_capturing: Callable[[], bool] = getattr(_C, "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
current_gpu: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)


def is_watched() -> bool:
    """Whether anything traces, intercepts or profiles operations."""
    return is_intercepted() or _C._autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled


def is_intercepted() -> bool:
    """Whether anything traces or intercepts operations. Choosing a default device does not count."""
    if _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active() or _C._is_tracing():
        return True
    modes = _C._len_torch_function_stack()
    return modes > 1 or bool(modes and type(_C._get_function_stack_at(0)).__name__ != "DeviceContext")


def is_traced() -> bool:
    """Whether the tensors made now may be fake, or be recorded into a graph."""
    keys = _C._TorchDispatchModeKey
    modes = (_C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
    return any(mode is not None for mode in modes) or _C._are_functorch_transforms_active()


def unobserved() -> Any:
    """Hides what runs inside from dispatch modes. Selective checkpointing counts the operations that it sees, and takes
    one's result for another's if some run only in the first pass."""
    return _python_dispatch._disable_current_modes()


def fake_tensors() -> Any:
    """A mode in which operations work out only their results' shapes, also if they are given real tensors."""
    return torch._subclasses.fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def memory_is_value(x: Tensor) -> bool:
    """Whether the tensor's memory holds its value.

    That is not so for subclasses, lazily negated views, or tensors without memory: meta, freed, batched and known
    zeros.
    """
    try:
        return type(x) in _ORDINARY and x.data_ptr() > x.storage_offset() * x.itemsize and not x.is_neg()
    except RuntimeError:
        return False


def is_known_zero(x: Tensor) -> bool:
    return x._is_zerotensor()


def is_batched_gradient(x: Tensor) -> bool:
    return _C._functorch.is_legacy_batchedtensor(x)


def is_tracked_by_func_grad(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and _C._functorch.is_gradtrackingtensor(x)


def version_of(x: Tensor) -> int:
    """A counter that rises with each change in place."""
    return x._version


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_context_parallel() -> bool:
    """PyTorch's `context_parallel()` works by replacing its own attention function for a while."""
    current = torch.nn.functional.scaled_dot_product_attention
    if current is _SDPA:
        return False
    module = sys.modules.get("torch.distributed.tensor.experimental._context_parallel._attention")
    return bool(getattr(module, "_replaced_functions", None)) and any(x is current for x in module._replaced_functions)  # type: ignore[union-attr]


def direct_apply(node: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`node.apply` without its preparations for `torch.func`."""
    return super(torch.autograd.Function, node).apply  # type: ignore[misc]


def unaliased_view(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Views a tensor that nothing else holds, in such a way that autograd does not take the result for a view."""
    return torch.ops.aten._unsafe_view.default(x, shape)


def accumulates_every_leaf() -> bool:
    """Whether this thread is inside a plain `backward()`, which adds each leaf's gradient to its `.grad`."""
    return _C._current_graph_task_id() >= 0 and torch.autograd._is_checkpoint_valid()


def is_recomputing() -> bool:
    """Whether this is inside a backward pass, in which nothing watches operations."""
    return not torch.compiler.is_compiling() and _C._current_graph_task_id() >= 0 and not is_watched()


def is_hooked(node: Any) -> bool:
    """Whether any Python hook would see the gradient that this leaf's node accumulates.

    A node does not list its hooks, but the handle of a new one holds them all.
    """
    if node.variable._backward_hooks or node.variable._post_accumulate_grad_hooks:
        return True
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return len(before.hooks_dict_ref()) > 1 or len(after.hooks_dict_ref()) > 1


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """The hooks that a call of the module runs, those for all modules included."""
    every = torch.nn.modules.module
    shared = every._global_forward_hooks or every._global_forward_pre_hooks
    shared = shared or every._global_backward_hooks or every._global_backward_pre_hooks
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    if not (shared or own):
        return []
    tables = [getattr(module, name) for name in HOOK_TABLES]
    return [hook for table in (*tables, *hook_tables()) for hook in table.values()]


def hook_tables() -> list[dict[int, Any]]:
    """The tables of the hooks that are registered for all modules."""
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOK_TABLES]


def bare_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy that shares the module's attributes, but whose parameters and children can be replaced in it alone."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=dict(module._parameters), _modules=dict(module._modules))
    return twin


def wrapped_layer(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside, if this is FSDP1's wrapper or one for checkpointing or offloading."""
    return module._modules.get("_checkpoint_wrapped_module", module._modules.get("_fsdp_wrapped_module"))


def within_compiled_call() -> bool:
    """Whether a compiled call is under way.

    That includes a frame that runs eagerly after a graph break, whose caller or callees may still be compiled.
    """
    return torch.compiler.is_compiling() or _C._dynamo.eval_frame.get_eval_frame_callback() is not None


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler before it is used."""
    return torch._compile._disable_dynamo(function)  # type: ignore[return-value]


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, likewise."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def process_group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """The function that Inductor's code allocates with: it skips the dispatcher, and uses the current device."""
    direct = getattr(_C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return direct or (lambda size, steps, dtype: torch.empty_strided(size, steps, dtype=dtype, device=device))


def stream_getter(device: torch.device) -> Callable[[], int]:
    """Gives the handle of the device's current stream."""
    if device.type != "cuda":
        return int
    if direct := getattr(_C, "_cuda_getCurrentRawStream", None):
        return functools.partial(direct, device.index)
    return lambda: torch.cuda.current_stream(device).cuda_stream


class _FlopFormulas(importlib.abc.MetaPathFinder):
    """Waits for `torch.utils.flop_counter` to be imported. Importing it here would import Triton, which must not
    happen before a program has had the chance to set `TRITON_INTERPRET`."""

    NAME = "torch.utils.flop_counter"

    def __init__(self) -> None:
        self.waiting: list[tuple[Any, Callable[..., int]]] = []

    def add(self, operation: Any, formula: Callable[..., int]) -> None:
        self.waiting.append((operation, formula))
        if self.NAME in sys.modules:
            self._register(sys.modules[self.NAME])
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self.NAME:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            self._register(module)

        spec.loader.exec_module = execute_and_register
        return spec

    def _register(self, module: ModuleType) -> None:
        while self.waiting:
            operation, formula = self.waiting.pop()
            module.register_flop_formula(operation, get_raw=True)(formula)


register_flop_formula = _FlopFormulas().add


def averaged_by_ddp(weights: list[Tensor]) -> Any:
    """The process group of the DDP wrapper whose call this is inside, if it takes one of these for a replica."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    taken = set(map(id, ddp._module_parameters)) if ddp is not None else set()
    return ddp.process_group if taken & set(map(id, weights)) else None


@constant_when_compiled
def is_exporting() -> bool:
    """PyTorch 2.11's compiler takes `torch.compiler.is_exporting()` for true wherever it traces that call."""
    return torch.compiler.is_exporting()
