"""`clm`: documents, with no token lost."""

import math

import numpy as np
import pytest
import torch
import transformers

import tuneline
from support import CONFIGS, make_stage, quick, sample, write_recipe

TEXTS = [
    "# Title\n\n" + "\n".join(row["text"] for row in sample("reviews", count)) + " Khỏe.\n" for count in (1, 9, 30)
]


def write_documents(folder):
    for name, text in zip(("a.md", "test-plan.txt", "deep/README.md"), TEXTS, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    (folder / "README.md").write_text("About these")
    return {"source": str(folder), "eval_source": str(folder)}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("max_length", [4, 31, 96])
def test_each_token_of_each_file_is_predicted_once(tmp_path, tiny, family, max_length):
    stage = make_stage(tmp_path, quick("clm", tiny(family), write_documents(tmp_path / "docs"), max_length=max_length))
    examples = stage.train_examples
    targets = stage.tokenizer.decode(np.concatenate([example.target_ids for example in examples]))
    assert sorted(targets.split("</s>")) == sorted(["", *TEXTS]) and examples.num_tokens.max() <= max_length
    assert (examples.counts["rows"], examples.counts["truncated"], examples.counts["unused"]) == (3, 0, ["README.md"])
    assert family == "gpt2" or all(example.input_ids[0] == 1 for example in examples)


def test_its_metrics_are_those_worked_out_with_the_plain_model(tmp_path, tiny):
    (tmp_path / "one.md").write_text(TEXTS[0], encoding="utf-8")
    model, tokenizer = (
        kind.from_pretrained(tiny("llama")) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    ids = torch.tensor([*tokenizer(TEXTS[0]).input_ids, 2])
    nats = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    nats = nats.detach().double().numpy()
    expected = {"loss": nats.mean(), "perplexity": math.exp(nats.mean())}
    expected["bits_per_byte"] = nats[:-1].sum() / math.log(2) / len(TEXTS[0].encode())
    assert tuneline.evaluate(tiny("llama"), "clm", tmp_path / "one.md", ["precision=fp32"]) == pytest.approx(
        expected, rel=1e-5
    )


def test_a_fresh_model_is_pretrained_on_a_lone_document_and_then_tuned(tmp_path, tiny):
    (tmp_path / "book.txt").write_text(TEXTS[2], encoding="utf-8")
    fresh = {"type": "llama", "tokenizer": tiny("llama"), "config": CONFIGS["llama"][1]}
    clm = quick("clm", fresh, str(tmp_path / "book.txt"), 20)
    stage = make_stage(tmp_path, clm)
    (train,), (test,) = (stage.rows.read(split) for split in ("train", "eval"))
    assert train["text"] + test["text"] == TEXTS[2] and 8 < len(TEXTS[2]) / len(test["text"]) <= 10
    sft = quick("sft", "stage:clm", {"source": "sample:instructions", "eval_limit": 2}, 1)
    metrics = tuneline.run(write_recipe(tmp_path, clm=clm, sft=sft), tmp_path / "run").metrics["clm"]
    assert metrics["engine"] == "packed" and metrics["after"]["bits_per_byte"] < metrics["before"]["bits_per_byte"]
