"""Each private name of a library that the source uses. An upgrade that drops one fails here, by name."""

import ast
import inspect
import re

import huggingface_hub
import pytest
import sacrebleu
import torch
import transformers
import trl
from peft.tuners.lora import LoraLayer
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from support import ROOT


def calls(owner, name):
    """Overriding a method does something only as long as the class still calls it."""
    return f"self.{name}(" in inspect.getsource(owner)


def attention_follows(name):
    config = transformers.LlamaConfig()
    vars(config)[name] = "ours"
    return config._attn_implementation == "ours"


def adamw_divides_by(name):
    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad, optimizer = torch.ones(1), torch.optim.AdamW([weight], betas=(0.0, 0.0), fused=True)
    setattr(optimizer, name, torch.tensor(4.0))
    optimizer.step()
    return optimizer.state[weight]["exp_avg"].item() == 0.25


STILL_THERE = {
    "_CACHED_NO_EXIST": lambda name: hasattr(huggingface_hub, name),
    "_attn_implementation_internal": attention_follows,
    "_cast_input_dtype": lambda name: hasattr(LoraLayer, name) and calls(inspect.getmodule(LoraLayer), name),
    "_checkpoint_wrapped_module": lambda name: hasattr(checkpoint_wrapper(torch.nn.ReLU()), name),
    "_compute_score_from_stats": lambda name: hasattr(sacrebleu.BLEU, name) and hasattr(sacrebleu.CHRF, name),
    "_efficient_attention_forward": lambda name: hasattr(torch.ops.aten, name),
    "_extract_corpus_statistics": lambda name: hasattr(sacrebleu.BLEU, name) and hasattr(sacrebleu.CHRF, name),
    "_flash_attention_forward": lambda name: hasattr(torch.ops.aten, name),
    "_foreach_zero_": lambda name: hasattr(torch, name),
    "_keys_to_ignore_on_save": lambda name: bool(getattr(transformers.MarianMTModel, name)),
    "_linear_pointwise": lambda name: hasattr(torch.ops.mkldnn, name) or not torch.backends.mkldnn.is_available(),
    "_reorder_linear_weight": lambda name: hasattr(torch.ops.mkldnn, name) or not torch.backends.mkldnn.is_available(),
    "_model_mapping": lambda name: transformers.LlamaConfig in getattr(transformers.AutoModelForCausalLM, name),
    "_precompute_ref_logps": lambda name: calls(trl.DPOTrainer, name),
    "_prepare_dataset": lambda name: calls(trl.SFTTrainer, name) and calls(trl.DPOTrainer, name),
    "_send_telemetry": lambda name: calls(trl.SFTTrainer.__base__, name),
    "grad_scale": adamw_divides_by,  # undocumented, though it has no underscore
}


@pytest.mark.parametrize("name", STILL_THERE)
def test_the_library_still_has_it(name):
    assert STILL_THERE[name](name)


def test_the_source_uses_no_other():
    used, defined = set(), set()
    for path in (ROOT / "pipelines").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.Attribute):
                own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
                (defined if own else used).add(node.attr)
            elif isinstance(node, ast.alias):
                used.add(node.name)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"_[a-z]+_\w+\.?", str(node.value)):
                used.add(node.value.rstrip("."))
    overridden = {name for name in defined if any(hasattr(each, name) for each in (trl.SFTTrainer, trl.DPOTrainer))}
    private = {name for name in (used - defined) | overridden if re.fullmatch(r"_[a-zA-Z]\w*", name)}
    assert private - {"_exit"} == STILL_THERE.keys() - {"grad_scale"}  # `os._exit` is public
