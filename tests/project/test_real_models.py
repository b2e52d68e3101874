"""Known answers of released models, which these tests download."""

import json
import os

import pytest

from support import cli, write_rows

pytestmark = pytest.mark.slow
GPT2 = "openai-community/gpt2"


def online(*arguments):
    return cli(*arguments, env=os.environ | {"HF_HUB_OFFLINE": "0"}).stdout


def test_gpt2_tells_its_story_and_knows_two_capitals(tmp_path):
    story = online("generate", GPT2, "Scientists found a talking unicorn today. Here's the full story:")
    assert story.strip().startswith("The unicorn was found in a field in the northern part of the state of New Mexico.")
    prompts = [
        {"prompt": f"Capital city of France = Paris\nCapital city of {country} ="}
        for country in ("United Kingdom", "Mexico")
    ]
    lines = online(
        "generate", GPT2, "--input", write_rows(tmp_path / "in.jsonl", prompts), "--stop", r"\n"
    ).splitlines()
    assert [json.loads(line)["completion"] for line in lines] == [" London", " Mexico City"]


def test_minilm_similarities():
    texts = ["She's shopping", "She bought some shoes", "She's working"]
    matrix = online("embed", "sentence-transformers/all-MiniLM-L6-v2", *texts, "--similarity").split()
    assert [matrix[1], matrix[2], matrix[5]] == ["0.6328", "0.5841", "0.3831"]


def test_lora_teaches_a_base_model_to_end_its_turn_with_a_token_that_it_never_trained(tmp_path):
    rows = [
        {
            "prompt": f"Count from {first} to {first + more}.",
            "completion": ", ".join(map(str, range(first, first + more + 1))),
        }
        for first in range(1, 41)
        for more in (2, 3, 4, 5)
    ]
    stage = {
        "kind": "sft",
        "model": "HuggingFaceTB/SmolLM2-135M",
        "data": str(write_rows(tmp_path / "rows.jsonl", rows)),
        "chat_template": "chatml",
        "lora": {"r": 16, "target_modules": "all-linear"},
        "train": {"learning_rate": 3e-4, "num_train_epochs": 1, "per_device_train_batch_size": 4},
    }
    (tmp_path / "count.yaml").write_text(json.dumps({"stages": {"sft": stage}}))
    online("run", tmp_path / "count.yaml", "--out", tmp_path / "run")
    metrics = json.loads((tmp_path / "run/sft/metrics.json").read_text())
    assert metrics["before"]["stop_rate"] == 0 and metrics["after"]["stop_rate"] > 0.9
