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
