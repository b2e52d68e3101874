"""One timed training run, in a process of its own: `contender.py RECIPE SETTING`. Prints its figures as JSON."""

import json
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from cases import SETTINGS, TURN_ENDS
from tuneline import stages
from tuneline.devices.allocator import prepare_torch
from tuneline.devices.cuda_recorder import CudaRecorder
from tuneline.devices.device import DTYPES, current_device
from tuneline.recipe.load import load_recipe
from tuneline.runner.resolve import resolve_stages


class Clock(transformers.TrainerCallback):
    """Times the steps after the first `skipped`. It lets the other contenders have the machine before it starts, and on
    a CPU after every step."""

    def __init__(self, skipped):
        self.skipped, self.marks, self.extra, self.stopped = skipped, [], 0.0, 0.0

    def now(self):
        current_device().synchronize()
        return time.perf_counter() - self.stopped

    @contextmanager
    def stopping(self):
        before = self.now()
        yield
        self.stopped += self.now() - before

    def end_turn(self):
        with self.stopping():
            print(TURN_ENDS, flush=True)
            sys.stdin.readline()

    def on_step_end(self, args, state, control, **_):
        self.step_ended(state.global_step, state.max_steps)

    def step_ended(self, step, total):
        if step in (self.skipped, total):
            self.marks.append(self.now())
        if step == self.skipped or current_device().is_cpu:
            self.end_turn()

    def milliseconds(self, steps):
        return 1000 * ((self.marks[1] - self.marks[0]) / (steps - self.skipped) + self.extra / steps)


def ours(stage, clock, folder):
    from tuneline.engine.training import graphs, train
    from tuneline.engine.training.checkpoints import Checkpoints
    from tuneline.engine.training.loop import Loop

    def timed_reference(*arguments, score=train.score_reference):
        clock.end_turn()
        started = clock.now()
        scores = score(*arguments)
        clock.extra = clock.now() - started
        return scores

    def timed_step(loop, step, train_step=Loop.train_step):
        update = train_step(loop, step)
        clock.step_ended(loop.done + 1, loop.source.total)
        return update

    training = stage.training(stage.scorer(stage.starting_model()), Checkpoints(folder), folder / "events.jsonl")
    with (
        patch.object(graphs, "STEPS_TO_REPAY_GRAPHS", 0),
        patch.object(train, "score_reference", timed_reference),
        patch.object(Loop, "train_step", timed_step),
        patch.object(
            CudaRecorder, "record", clock.stopping()(CudaRecorder.record)
        ),  # once a size, however long the run
    ):
        return training.run().report["history"]


def turns_as_rows(stage, trl_rows, arguments):
    """Each step has the turns of our step's conversations. On a CPU they go one at a time, so that none is padded."""
    source = stage.step_source()
    steps = [[row for each in source.step(number).values() for row in trl_rows(each)] for number in range(source.total)]
    (turns,) = set(map(len, steps))
    together = turns if torch.cuda.is_available() else 1
    arguments = arguments | {"per_device_train_batch_size": together, "gradient_accumulation_steps": turns // together}
    return [row for step in steps for row in step], arguments | {"train_sampling_strategy": "sequential"}


def grpo_trainer(stage, options, arguments):
    """On a CPU it takes about as many tokens at a time as we do, which is as fast there and takes far less memory."""
    import datasets
    import trl

    def reward(completions, **_):
        return [float(bool(re.search(spec.rewards[0].regex, reply["content"]))) for (reply,) in completions]

    spec, source, rows = stage.spec, stage.step_source(), list(stage.rows.read("train"))
    order = [stage.train_examples.rows[index] for number in range(source.total) for index in source.step(number)]
    arguments |= {key: getattr(spec, key) for key in ("num_generations", "max_completion_length")}
    if not torch.cuda.is_available():
        together = 8 if stage.train_examples.num_tokens.mean() < 256 else 4
        accumulation = stage.job.global_batch_size // together
        arguments |= {"per_device_train_batch_size": together, "gradient_accumulation_steps": accumulation}
    config = trl.GRPOConfig(model_init_kwargs=options, shuffle_dataset=False, **arguments)
    prompts = datasets.Dataset.from_list([{"prompt": rows[row]["prompt"]} for row in order])
    return trl.GRPOTrainer(spec.model, reward, config, prompts)


def stock(stage, clock, folder, setting):
    """The stock trainers as their documentation uses them, on the same token ids in the same order."""
    import datasets
    import peft
    import trl

    from tuneline.models.quantize import quantization_config

    spec, tokenizer = stage.spec, stage.tokenizer
    torch.backends.cuda.enable_cudnn_sdp(setting != "no-cudnn")
    options = {"use_kernels": False, "dtype": DTYPES[stage.precision if spec.lora else "fp32"]}
    if spec.quantization:
        options["quantization_config"] = quantization_config(spec.quantization, options["dtype"], ["lm_head"])
    arguments = spec.train.given() | SETTINGS[setting]
    arguments |= {"output_dir": str(folder), "save_strategy": "no", "disable_tqdm": True, "seed": stage.job.seed}
    arguments |= {"bf16": stage.precision == "bf16", "use_cpu": not torch.cuda.is_available()}

    if spec.kind == "grpo":
        trainer = grpo_trainer(stage, options, arguments)
    elif spec.kind in ("sft", "dpo"):
        trl_rows = stage.objective().stock_loss().trl_rows
        rows = [row | {"length": example.num_tokens} for example in stage.train_examples for row in trl_rows(example)]
        if len(rows) > len(stage.train_examples):
            rows, arguments = turns_as_rows(stage, trl_rows, arguments)
        rows = datasets.Dataset.from_list(rows)
        kind, config = (trl.SFTTrainer, trl.SFTConfig) if spec.kind == "sft" else (trl.DPOTrainer, trl.DPOConfig)
        trainer = type("Pretokenized", (kind,), {"_prepare_dataset": lambda self, dataset, *_: dataset})(
            spec.model,
            args=config(max_length=None, model_init_kwargs=options, remove_unused_columns=False, **arguments),
            train_dataset=rows,
            processing_class=tokenizer,
            peft_config=spec.lora and peft.LoraConfig(task_type="CAUSAL_LM", **spec.lora.model_dump()),
        )
    else:
        arguments.pop("pad_to_multiple_of", None)
        masked = spec.kind == "mlm"
        rows = [
            {"input_ids": example.input_ids.tolist()} | ({} if masked else {"labels": int(example.target_ids[0])})
            for example in stage.train_examples
        ]
        auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForSequenceClassification
        collator = transformers.DataCollatorForLanguageModeling if masked else transformers.DataCollatorWithPadding
        model = auto.from_pretrained(spec.model, **options)
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**arguments), collator(tokenizer), rows)
    trainer.add_callback(clock)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def main(recipe, setting):
    with tempfile.TemporaryDirectory() as scratch:
        overrides = ["timed.train.torch_compile=true"] if setting == "ours-compiled" else []
        (found,) = resolve_stages(load_recipe(recipe, overrides), Path(scratch)).values()
        stage = stages.create(found.job)
        steps = stage.spec.train.max_steps
        least = 1 if stage.spec.kind == "grpo" else 2  # its one step is many forward passes
        clock = Clock(max(least, steps // (2 if torch.cuda.is_available() else 10)))  # a GPU is slow to become steady
        history = (
            ours(stage, clock, Path(scratch))
            if setting.startswith("ours")
            else stock(stage, clock, Path(scratch), setting)
        )
    figures = {"step_ms": clock.milliseconds(steps), "peak_gib": current_device().peak_memory() / 2**30}
    print(json.dumps(figures | {"loss": history[-1]["loss"], "precision": stage.precision}))


if __name__ == "__main__":
    prepare_torch()
    main(*sys.argv[1:])
