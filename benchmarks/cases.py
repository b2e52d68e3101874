"""The set-ups that are timed, and the stock settings that each is timed against."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from tuneline.devices.allocator import HUGE_PAGES, KERNEL_CACHES

# A rival's environment. It keeps freed memory and gets huge pages, as tuneline does, and torch's own kernel caches.
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "64000000000", HUGE_PAGES: "1"}
TUNED |= dict.fromkeys(KERNEL_CACHES, "1024")
TURN_ENDS = "your turn"
HUB_DATA = {
    "alpaca": {"source": "tatsu-lab/alpaca"},
    "hh-rlhf": {"source": "Anthropic/hh-rlhf"},
    "gsm8k": {"source": "openai/gsm8k", "name": "main"},
    "imdb": {"source": "stanfordnlp/imdb"},
    "wikitext-2": {"source": "Salesforce/wikitext", "name": "wikitext-2-raw-v1"},
}
GPT2, MISTRAL = "openai-community/gpt2", "mistralai/Mistral-7B-v0.3"
SMALL_BERT = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 512,
    "max_position_embeddings": 128,
}
SMOL = "HuggingFaceTB/SmolLM2-135M"
# About 100M parameters each, with SmolLM2's tokenizer.
_SMALL = {"vocab_size": 49152, "tie_word_embeddings": True, "num_attention_heads": 8, "num_key_value_heads": 2}
_SMALL |= {"hidden_size": 512, "head_dim": 64, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
HYBRID = _SMALL | {"model_type": "qwen3_5_text", "num_hidden_layers": 16, "intermediate_size": 2048}
HYBRID |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8, "linear_key_head_dim": 64}
HYBRID |= {"linear_value_head_dim": 64}
EXPERTS = _SMALL | {"model_type": "qwen3_moe", "num_hidden_layers": 10, "moe_intermediate_size": 256}
EXPERTS |= {"num_experts": 16, "num_experts_per_tok": 4}
QWEN3_TEMPLATE = str(Path(find_spec("trl").origin).parent / "chat_templates" / "qwen3.jinja")
LORA = {"lora": {"r": 16, "target_modules": "all-linear"}}
# Random weights never stop, and about half of their samples earn this reward, so no sample or group is spared.
GRPO = {"rewards": [{"regex": r"^\W*[a-m]"}], "num_generations": 8, "max_completion_length": 64}


@dataclass(frozen=True)
class Case:
    kind: str
    model: str  # whose configuration and tokenizer the random weights have
    data: str
    batch: int
    max_length: int
    cpu_steps: int = 0  # 0 where it takes a GPU
    gpu_steps: int = 200
    config: dict = field(default_factory=dict)  # changes; with a `model_type`, to that type's defaults
    stage: dict = field(default_factory=dict)


CASES = {
    "sft-gpt2": Case("sft", GPT2, "alpaca", 4, 512, cpu_steps=20),
    "sft-gpt2-32": Case("sft", GPT2, "alpaca", 32, 512),
    "dpo-gpt2": Case("dpo", GPT2, "hh-rlhf", 4, 512, cpu_steps=8),
    "distilbert": Case("classification", "distilbert/distilbert-base-uncased", "imdb", 16, 256, cpu_steps=10),
    "mlm-bert": Case("mlm", "google-bert/bert-base-uncased", "wikitext-2", 16, 128, cpu_steps=60, config=SMALL_BERT),
    "sft-hybrid": Case("sft", SMOL, "alpaca", 8, 512, cpu_steps=12, config=HYBRID),
    "sft-experts": Case("sft", SMOL, "alpaca", 8, 512, cpu_steps=12, config=EXPERTS),
    "sft-reasoning": Case("sft", SMOL, "reasoning", 1, 4096, cpu_steps=6, stage={"chat_template": QWEN3_TEMPLATE}),
    "grpo-short": Case("grpo", f"{SMOL}-Instruct", "gsm8k", 32, 1024, cpu_steps=2, gpu_steps=10, stage=GRPO),
    "grpo-long": Case("grpo", f"{SMOL}-Instruct", "worked-examples", 32, 1024, cpu_steps=2, gpu_steps=10, stage=GRPO),
    "sft-mistral-lora": Case("sft", MISTRAL, "alpaca", 16, 512, gpu_steps=40, stage=LORA),
    "dpo-mistral-lora": Case("dpo", MISTRAL, "hh-rlhf", 8, 512, gpu_steps=24, stage=LORA),
    "sft-mistral-qlora": Case("sft", MISTRAL, "alpaca", 16, 512, gpu_steps=40, stage=LORA | {"quantization": "4bit"}),
}

# Arguments for the stock trainer. All but `default` turn off the activation checkpointing that TRL turns on.
_PLAIN = {"activation_checkpointing": False}
SETTINGS = {
    "default": {},
    "tuned": _PLAIN,
    "tight": _PLAIN | {"pad_to_multiple_of": None},  # on a GPU with cuDNN attention, TRL otherwise rounds up
    "grouped": _PLAIN | {"pad_to_multiple_of": None, "train_sampling_strategy": "group_by_length"},
    "no-cudnn": _PLAIN,
    "liger": _PLAIN | {"use_liger_kernel": True},
    "compiled": _PLAIN | {"torch_compile": True},
    "padding-free": _PLAIN | {"padding_free": True},
}


def settings_for(case: Case, on_gpu: bool) -> list[str]:
    if case.kind == "grpo":
        return ["tuned", "no-cudnn"] if on_gpu else ["tuned"]
    names = list(SETTINGS) if on_gpu else ["tuned", "grouped"]
    without = {"sft": [], "dpo": ["padding-free"]}.get(case.kind, ["default", "tight", "padding-free", "liger"])
    return [name for name in names if name not in without and (name, case.data) != ("grouped", "reasoning")]
