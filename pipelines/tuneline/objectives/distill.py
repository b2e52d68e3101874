"""Distillation: at each token in the loss, the student's whole distribution is drawn to the teacher's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuneline.data.example import Example
from tuneline.objectives.base import Needs, Objective, Targets


@dataclass(frozen=True)
class Divergence(Objective):
    """The mean over tokens of a generalized Jensen-Shannon divergence, with both models' logits over `temperature`:

    beta = 0     KL(teacher || student)
    beta = 1     KL(student || teacher)
    between      beta * KL(teacher || m) + (1 - beta) * KL(student || m), with m = beta * teacher + (1 - beta) * student
    """

    teacher: Callable[[Sequence[Example]], Tensor]
    beta: float
    temperature: float = 1.0
    chunk: int = 2**25  # logits to work on at once

    @property
    def needs(self) -> Needs:
        return Needs(logits=True, teacher=self.teacher)

    def weight(self, example: Example) -> float:
        return float(example.weights.sum(dtype=float))

    def sums(self, outputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        assert targets.teacher_logits is not None
        real = len(targets.teacher_logits)  # the outputs may be padded
        return {"loss": (self.by_token(outputs[:real], targets.teacher_logits) * targets.weights[:real]).sum()}

    def by_token(self, student: Tensor, teacher: Tensor) -> Tensor:
        """[S, V] twice -> [S]. Two models of one vocabulary can have different numbers of spare outputs."""
        shared = min(student.shape[1], teacher.shape[1])
        return _Chunked.apply(student[:, :shared], teacher[:, :shared], self._formula, max(1, self.chunk // shared))

    def _formula(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        student, teacher = ((each / self.temperature).log_softmax(-1) for each in (student_logits, teacher_logits))
        if self.beta in (0, 1):
            return _kl(student, teacher) if self.beta else _kl(teacher, student)
        mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log1p(-self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


class _Chunked(torch.autograd.Function):
    """A formula of each row, in fp32 and a few rows at a time. Only its gradient is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, formula: Callable[..., Tensor], rows: int) -> Tensor:
        trains, values = ctx.needs_input_grad[0], []
        # fp16 would round the many small entries to 0, since the loss scale comes only with the backward pass.
        dtype = torch.float32 if student.dtype == torch.float16 else student.dtype
        slopes = torch.empty(student.shape if trains else 0, dtype=dtype, device=student.device)
        for start in range(0, len(student), rows):
            part = student[start : start + rows].detach().float().requires_grad_(trains)
            with torch.enable_grad():
                value = formula(part, teacher[start : start + rows].float())
                if trains:
                    slopes[start : start + rows] = torch.autograd.grad(value.sum(), part)[0]
            values.append(value.detach())
        ctx.save_for_backward(slopes)
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (slopes,) = ctx.saved_tensors
        return slopes * gradient[:, None].to(slopes.dtype), None, None, None
