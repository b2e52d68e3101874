"""What this machine is, and which fast paths work on it. Each is judged by the very check that a run makes."""

import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline import stages
from tuneline.console import say
from tuneline.data.encoding.vocabulary import learn_tokenizer
from tuneline.data.sources.refs import SAMPLES
from tuneline.devices import cpu_linear, processes
from tuneline.devices.device import DTYPES, current_device
from tuneline.engine.generation.generator import Generator
from tuneline.engine.generation.sampling import Request, SamplingParams
from tuneline.engine.packing import attention, kernels
from tuneline.engine.packing.segments import Segments
from tuneline.engine.probing import relative_gap
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.checkpoints import Checkpoints
from tuneline.engine.training.engine import Engine
from tuneline.engine.training.graphs import STEPS_TO_REPAY_GRAPHS
from tuneline.errors import UserError, first_line
from tuneline.recipe.load import build_recipe
from tuneline.recipe.schema import Tokenizer
from tuneline.runner import lock
from tuneline.runner.resolve import resolve_stages

_WIDTH = 64  # of a head
_LLAMA = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8}
_LLAMA |= {"num_key_value_heads": 4, "max_position_embeddings": 512}
_ROUNDING = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.05}  # of a whole gradient, relative to its norm


@dataclass(frozen=True)
class Finding:
    path: str
    used: bool
    why: str
    milliseconds: float | None = None
    stock_milliseconds: float | None = None
    gradient_gap: float | None = None  # from TRL's


def doctor() -> dict[str, Any]:
    """Check and time each fast path on a small model with random weights. `sound` is false if one is wrong."""
    if processes.count() > 1:
        raise UserError("`doctor` looks at one device; start it without a launcher")
    device = current_device()
    findings: list[Finding] = []
    with device.fork_rng(), tempfile.TemporaryDirectory() as scratch:
        stage = _stage(Path(scratch))
        checks = {
            "attention kernels": partial(_kernels, stage.precision),
            "training": partial(_training, stage, Path(scratch)),
            "generation": partial(_generation, stage),
            "oneDNN layers": partial(_onednn, stage.precision),
        }
        is_sound = True
        for name, check in checks.items():
            say(f"checking {name}")
            try:
                findings.extend(check())
            except Exception as error:  # whatever it is, it is what a bug report needs
                findings.append(Finding(name, False, f"stopped with {type(error).__name__}: {first_line(error)}"))
                is_sound = False
    native = [name for name in ("bf16", "fp16") if device.computes_in(name)]
    return {
        "hardware": device.describe() | device.details() | {"platform": platform.platform()},
        "versions": lock.versions() | {"torch": str(torch.__version__)},
        "precision": stage.precision,
        "native_half_types": native,
        "paths": list(map(asdict, findings)),
        "sound": is_sound and all((each.gradient_gap or 0) <= _ROUNDING[stage.precision] for each in findings),
    }


def _stage(folder: Path) -> Any:
    texts = (SAMPLES / "instructions.jsonl").read_text(encoding="utf-8").splitlines()
    tokenizer = learn_tokenizer(partial(iter, texts), Tokenizer.model_construct(vocab_size=1000))
    tokenizer.save_pretrained(folder / "tokenizer")
    model = {"type": "llama", "tokenizer": str(folder / "tokenizer"), "config": _LLAMA}
    train = {"max_steps": STEPS_TO_REPAY_GRAPHS, "per_device_train_batch_size": 16, "torch_compile": False}
    settings = {"kind": "sft", "model": model, "data": "sample:instructions", "train": train}
    (plan,) = resolve_stages(build_recipe({"name": "doctor", "stages": {"sft": settings}}, folder), folder).values()
    return stages.create(plan.job)


def _milliseconds(work: Callable[[], Any]) -> float:
    """The best of three, after one call to warm up."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        work()
        current_device().synchronize()
        times.append(time.perf_counter() - started)
    return 1000 * min(times[1:])


def _kernels(precision: str) -> Iterator[Finding]:
    """Beside attention in dense blocks, which is what a run does without them."""
    device, dtype, widths = current_device(), DTYPES[precision], (_WIDTH, _WIDTH)
    lengths, options = np.arange(40, 360, 20), attention.Options(True, _WIDTH**-0.5)
    segments = Segments(lengths, lengths, device)
    row = torch.randn(int(lengths.sum()), 8, _WIDTH).to(device.torch_device, dtype)
    for name, kernel in kernels.KERNELS.items():
        path, problem = f"{name} attention", partial(kernels.kernel_problem, kernel, device, dtype, widths)
        if not device.has_attention_kernels:
            yield Finding(path, False, "it needs an NVIDIA or AMD GPU")
        elif why := problem(kernels.trial_call(True, False, False)):
            yield Finding(path, False, why)
        else:
            calls = {
                "a window": kernels.trial_call(True, True, False),
                "dropout": kernels.trial_call(True, False, True),
            }
            limits = "".join(
                f"; not with {feature}: {why}" for feature, call in calls.items() if (why := problem(call))
            )
            used = kernels.kernel_for(device, dtype, widths, options.call) is kernel
            yield Finding(
                path,
                used,
                ("it gives the formula's result" if used else "it works, but flash comes first") + limits,
                _milliseconds(partial(kernel, row, row, row, segments, options.call)),
                _milliseconds(partial(attention.blockwise, row, row, row, segments, options)),
            )


def _training(stage: Any, folder: Path) -> Iterator[Finding]:
    """One step's forward and backward passes, beside TRL's."""
    device, step = current_device(), stage.step_source().step(0)

    def engine_of(name: str) -> Any:
        scorer = Scorer.checked(stage.starting_model(), stage.head, stage.precision, name)
        return stage.training(scorer, Checkpoints(folder), folder / "events.jsonl").engine()

    def backward(loss: Tensor) -> None:
        scaler = stock.trainer.accelerator.scaler  # as in a run, or fp16's small gradients would be lost
        with device.autocast("fp32"):
            (scaler.scale(loss) if scaler else loss).backward()

    def train(engine: Engine) -> None:
        engine.model.train().zero_grad()
        with device.autocast(stage.precision):
            engine.run_step(step, lambda part, _: engine.accumulate(engine.model, part, backward))

    def timed(engine: Engine) -> tuple[float, Tensor]:
        milliseconds = _milliseconds(partial(train, engine))
        return milliseconds, torch.cat([weight.grad.flatten() for weight in engine.model.parameters()])

    def in_use(path: str, why: str) -> Finding:
        milliseconds, gradient = timed(ours)
        return Finding(path, True, why, milliseconds, stock_milliseconds, relative_gap(gradient, expected))

    stock = engine_of("trl")
    stock_milliseconds, expected = timed(stock)
    try:
        ours = engine_of("packed")
    except UserError as error:
        yield Finding("packed training", False, str(error), stock_milliseconds=stock_milliseconds)
        return
    yield in_use("packed training", "it passes the start-up check")
    if not device.has_cuda_graphs:
        yield from (
            Finding(path, False, "they need an NVIDIA or AMD GPU") for path in ("compiled blocks", "CUDA graphs")
        )
        return
    problem = ours.compile()
    yield (
        Finding("compiled blocks", False, problem)
        if problem
        else in_use("compiled blocks", "in runs of thousands of steps")
    )
    problem = ours.why_no_graphs(step[next(iter(step))]) or ours.start_replaying()
    why = f"in runs of at least {STEPS_TO_REPAY_GRAPHS} steps"
    yield Finding("CUDA graphs", False, problem) if problem else in_use("CUDA graphs", why)


def _generation(stage: Any) -> Iterator[Finding]:
    """16 tokens for each of 16 prompts, beside transformers' `generate`."""
    scorer = Scorer.checked(stage.starting_model(), stage.head, stage.precision)
    if not (scorer.packed and scorer.packed.decodes):
        yield Finding("packed generation", False, "tokens fed through its cache do not score as they do without it")
        return
    requests = [Request(example.prompt_ids.tolist()) for example in stage.step_source().step(0).values()]
    ours = Generator(scorer.model, scorer.precision, scorer.packed)
    generators = (ours, replace(ours, packed=None))
    times = (_milliseconds(partial(each.generate_batch, requests, SamplingParams(16))) for each in generators)
    yield Finding("packed generation", True, "it passes the start-up check", *times)


def _onednn(precision: str) -> Iterator[Finding]:
    """A layer on 16 tokens, beside torch's plain one."""
    if not current_device().has_onednn:
        yield Finding("oneDNN layers", False, "they need an x86 CPU")
    elif problem := cpu_linear.onednn_problem(DTYPES[precision]):
        yield Finding("oneDNN layers", False, problem)
    else:
        weight, inputs = (torch.randn(rows, 1024).to(DTYPES[precision]) for rows in (4096, 16))
        layers = (cpu_linear.frozen_linear(weight, None), partial(torch.nn.functional.linear, weight=weight))
        times = (_milliseconds(partial(layer, inputs)) for layer in layers)
        yield Finding("oneDNN layers", True, "for scoring and generating", *times)
