"""A CUDA graph's stand-in: the aten calls are taped once, and replayed on the same tensors with no Python between."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2, aten.bincount}


class NoReadingBack(TorchDispatchMode):
    """Raises where a GPU would be waited for, as `torch.cuda.set_sync_debug_mode("error")` does."""

    class Conversions(TorchFunctionMode):  # on a CPU these reach no operator
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
                raise RuntimeError(f"called a synchronizing operation: {function.__name__}")
            return function(*args, **kwargs or {})

    def __enter__(self):
        self.conversions = self.Conversions().__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.conversions.__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        packet = operator.overloadpacket
        by_mask = packet in (aten.index, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if packet in _WAITING or by_mask:
            raise RuntimeError(f"called a synchronizing operation: {operator}")
        with torch._C.DisableTorchFunction():  # our stand-ins for kernels may read what they like
            return self.call(operator, args, kwargs or {})

    def call(self, operator, args, kwargs):
        return operator(*args, **kwargs)


class Tape(NoReadingBack):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def call(self, operator, args, kwargs):
        if operator is aten.lift_fresh.default and args[0].numel() > 1:
            raise RuntimeError("a copy from the host is not permitted when the stream is capturing")
        for value, argument in zip(args, operator._schema.arguments, strict=False):
            if argument.alias_info and argument.alias_info.is_write and torch.Tag.inplace_view not in operator.tags:
                self.overwritten += [(tensor.data, tensor.clone()) for tensor in tree_leaves(value)]
        result = operator(*args, **kwargs)
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, *tree_map_only(torch.Tensor, lambda each: each.data, (args, kwargs, result))))
        return result

    def replay(self):
        with torch.no_grad():
            for operator, args, kwargs, result in self.calls:
                for fixed, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(fixed, torch.Tensor) and fixed.data_ptr() != new.data_ptr():
                        fixed.copy_(new)


class TapeRecorder:
    def __init__(self, tapes):
        self.tapes = tapes

    def warm_up(self, work):
        with NoReadingBack():
            work()

    def record(self, work):
        """A capture computes nothing and draws nothing, so all that this did is undone."""
        tape = Tape()
        try:
            with torch.random.fork_rng([]), tape:
                work()
        finally:
            while tape.overwritten:
                tensor, values = tape.overwritten.pop()
                tensor.copy_(values)
        self.tapes.append(len(tape.calls))
        return tape.replay
