"""Merging a part at a time gives what peft gives at once."""

import subprocess
import sys

import peft
import pytest
import torch
import transformers

from support import CONFIGS, write_recipe
from tuneline.devices import streaming
from tuneline.models import save
from tuneline.models.load import load_weights
from tuneline.models.locate import ModelRef
from tuneline.models.merge import load_for_one_pass, rounded_layers, save_merged
from tuneline.models.quantize import dequantized


def adapter_on(base, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return adapted.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["input_layernorm", "lm_head"]}),
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_the_shards_load_as_the_merged_model(tmp_path, tiny, monkeypatch, family, settings):
    monkeypatch.setitem(CONFIGS, "mixtral", ("causal", CONFIGS["llama"][1] | {"num_local_experts": 4}))
    adapted, ids = adapter_on(tiny(family), tmp_path / "adapter", **settings), torch.arange(5, 14)[None]
    monkeypatch.setattr(save, "_SHARD_BYTES", 1)
    save_merged(adapter := ModelRef(str(tmp_path / "adapter")), tmp_path / "merged")
    assert len(list((tmp_path / "merged").glob("model-0000?-of-00003.safetensors"))) == 3
    merged, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    for model in (merged, load_for_one_pass(adapter, "causal").cpu()):
        torch.testing.assert_close(model(ids).logits, adapted(ids).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_layer_is_rounded_as_loading_quantizes_it_in_either_half_type(tiny, family, quantization, dtype):
    base = ModelRef(tiny(family, dtype=torch.float16))
    plain, quantized = load_weights(base, "causal", "auto"), load_weights(base, "causal", dtype, quantization)
    layers = {name: layer for name, layer in quantized.named_modules() if "bitsandbytes" in type(layer).__module__}
    rounded = rounded_layers(base, "causal", quantization)
    assert rounded.keys() == layers.keys() and layers
    for name, layer in layers.items():
        ours = rounded[name](plain.get_submodule(name).weight)
        assert torch.equal(ours.T if family == "gpt2" else ours, dequantized(layer))


def test_one_block_at_a_time_is_on_the_device(tiny):
    """fp64 stands for the device."""
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama")), torch.arange(5, 14)[None]
    expected, seen = model(ids).logits, []
    streaming.stream_blocks(model, lambda weight: weight.data.double())
    for block in model.model.layers:
        block.mlp.register_forward_pre_hook(
            lambda *_: seen.append([each.mlp.up_proj.weight.itemsize for each in model.model.layers])
        )
    torch.testing.assert_close(model(ids).logits.float(), expected)
    assert seen == [[8, 4], [4, 8]] and {weight.itemsize for weight in model.model.layers.parameters()} == {4}


PEAK = """
import re, sys, tuneline
from pathlib import Path
for recipe in sys.argv[1:]:
    tuneline.run(recipe, recipe + ".out")
    print(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is told to forget pages")
def test_the_peak_does_not_grow_with_the_number_of_layers(tmp_path, tiny):
    recipes = []
    for layers in (1, 24):  # of 48 MiB each
        base = tiny("llama", hidden_size=512, intermediate_size=7680, num_hidden_layers=layers)
        adapter_on(base, tmp_path / f"{layers}", target_modules="all-linear")
        recipes.append(write_recipe(tmp_path, f"{layers}.yaml", merge={"kind": "merge", "model": f"./{layers}"}))
    script = "from tuneline.models import save; save._SHARD_BYTES = 1" + PEAK
    done = subprocess.run([sys.executable, "-c", script, *recipes], capture_output=True, text=True, check=True)
    one, many = map(int, done.stdout.split())
    assert (many - one) / 2**10 < 300
