"""Running a model that is too large for its device: its blocks stay on the host, and each visits while it runs.

On the host they cost little, since transformers maps a checkpoint's files into memory without reading them.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from tuneline.devices import allocator
from tuneline.devices.device import current_device

Fetch = Callable[[nn.Parameter], Tensor]  # a weight's values on the device
_HOOKS: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the members of the model's outermost lists of layers, but for those that share a weight."""
    owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))

    def below(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            is_layer = any(child.children()) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
            if isinstance(module, nn.ModuleList) and is_layer:
                yield prefix + name, child
            else:
                yield from below(child, f"{prefix}{name}.")

    found = below(model, "")
    return {name: block for name, block in found if all(owners[id(weight)] == 1 for weight in block.parameters())}


def outside_blocks(model: nn.Module) -> list[nn.Parameter]:
    inside = {id(weight) for block in blocks(model).values() for weight in block.parameters()}
    return [weight for weight in model.parameters() if id(weight) not in inside]


def _to_device(weight: Tensor) -> Tensor:
    return weight.data.to(current_device().torch_device)


def stream_blocks(model: nn.Module, fetch: Fetch = _to_device, once: bool = False) -> None:
    """Put all but the blocks on the device. With `once`, the host forgets a block's pages after it has run."""
    for weight in outside_blocks(model):
        weight.data = fetch(weight)
    for buffer in model.buffers():
        buffer.data = _to_device(buffer)
    _HOOKS[model] = [hook for block in blocks(model).values() for hook in _visiting(block, fetch, once)]


def _visiting(block: nn.Module, fetch: Fetch, once: bool) -> list[Any]:
    visit = ExitStack()

    def arrive(module: nn.Module, _: Any) -> None:
        for weight in module.parameters():
            visit.callback(setattr, weight, "data", weight.data)
            if once:
                visit.callback(allocator.page_out, weight.data_ptr(), weight.nbytes)
            weight.data = fetch(weight)

    def leave(*_: Any) -> None:
        visit.close()

    return [block.register_forward_pre_hook(arrive), block.register_forward_hook(leave, always_call=True)]


def stop_streaming(model: nn.Module) -> bool:
    """Returns whether it was streamed. Its blocks are left on the host."""
    for hook in (hooks := _HOOKS.pop(model, None)) or ():
        hook.remove()
    return hooks is not None
