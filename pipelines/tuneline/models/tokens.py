"""Tokens that a model has yet to learn: added ones, and those of a chat template that its base was never trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_SAME_DIRECTION, _NEARLY_ZERO = 0.999, 0.05


@dataclass(frozen=True)
class NewTokens:
    """Each token is given with those that spelled it before. It starts as their mean."""

    size: int = 0  # the rows that the embeddings need
    added: Mapping[int, list[int]] = field(default_factory=dict)
    doubtful: Mapping[int, list[int]] = field(default_factory=dict)  # these have a row, which may be untrained
    unless_trained: int | None = None  # an end token that the model does stop at: if its row is trained, all are

    def prepare(self, model: Any) -> list[int]:
        """Resize the embeddings and give these tokens their first values. Returns the ids that must be learned."""
        if not self.added and not self.doubtful:
            return []
        resize(model, self.size)
        matrices, doubtful = [module.weight.data for module in embedding_modules(model).values()], self.doubtful
        if matrices[0].is_meta:
            return sorted({*self.added, *(doubtful if self.unless_trained is None else ())})
        if self.unless_trained is not None and not any(_is_untrained(each, self.unless_trained) for each in matrices):
            doubtful = {}
        for matrix in matrices:
            unused = doubtful if self.unless_trained is None else {}  # a row that may be in use is never replaced
            untrained = {token: pieces for token, pieces in unused.items() if _is_untrained(matrix, token)}
            for token, pieces in {**self.added, **untrained}.items():
                matrix[token] = matrix[pieces].float().mean(0) if pieces else _typical_row(matrix, token)
        return sorted({*self.added, *doubtful})


def _is_untrained(matrix: Tensor, token: int) -> bool:
    """Tokens that never occur all get the same updates, so their rows end up alike, or decay to nothing."""
    norms = torch.linalg.vector_norm(matrix, dim=1).float()
    cosines = torch.cat([torch.cosine_similarity(part.float(), matrix[token].float()) for part in matrix.split(4096)])
    return bool(norms[token] < _NEARLY_ZERO * norms.median() or (cosines > _SAME_DIRECTION).sum() > 2)


def _typical_row(matrix: Tensor, token: int) -> Tensor:
    deviation, mean = torch.std_mean(matrix[: min(token, 10_000)].float(), 0)
    return mean + deviation * torch.randn(len(mean), generator=torch.Generator().manual_seed(token)).to(mean.device)


def embedding_modules(model: Any) -> dict[str, Any]:
    """By path: the input embeddings, and the output layer unless it is tied to them."""
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    wanted = [first] if last is None or last.weight is first.weight else [first, last]
    return {name: module for name, module in model.named_modules() if any(module is each for each in wanted)}


def resize(model: Any, rows: int) -> None:
    """Only ever up. New rows are zero, so that a base comes out the same whenever it is loaded."""
    if rows > len(model.get_input_embeddings().weight):
        shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
        model.resize_token_embeddings(rows, mean_resizing=False)
        for name, weight in model.named_parameters():
            if weight.shape != shapes[name]:
                weight.data[shapes[name][0] :] = 0


def without_token_adapter(module: Any) -> Any:
    """The layer inside peft's wrapper for trainable tokens, whose own `weight` has the learned rows put in."""
    return module.original_module if hasattr(module, "token_adapter") else module
