"""The stock way of doing what each command does, at its fastest settings: `stock.py FUNCTION ARGUMENT...`.

Each function imports what it needs, as a script of its own would.
"""

import json
import sys
import tempfile
from pathlib import Path


def read(path, column):
    return [json.loads(line)[column] for line in Path(path).read_text().splitlines()]


def fastest_dtype():
    import torch

    return "bfloat16" if torch.cuda.is_available() or torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


def predict(model, path):
    from transformers import pipeline

    texts = sorted(read(path, "text"), key=len)
    pipeline("text-classification", model, dtype=fastest_dtype())(texts, batch_size=8, truncation=True)


def embed(model, path):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(model).encode(read(path, "text"), batch_size=128)


def generate(model, path):
    from transformers import pipeline

    writer = pipeline("text-generation", model)
    writer.tokenizer.pad_token, writer.tokenizer.padding_side = writer.tokenizer.eos_token, "left"
    writer(read(path, "instruction"), batch_size=64, max_new_tokens=50, do_sample=False)


def chat(model, path):
    from transformers import pipeline

    writer, text = pipeline("text-generation", model), ""
    options = {"max_new_tokens": 50, "do_sample": False, "return_full_text": False, "tokenizer": writer.tokenizer}
    for question in read(path, "instruction"):
        text += f"\n\nHuman: {question}\n\nAssistant:"
        reply = writer(text, stop_strings=["\nHuman:", "\nAssistant:"], **options)[0]["generated_text"]
        text += f" {reply.split('Human:')[0].split('Assistant:')[0].strip()}{writer.tokenizer.eos_token}"


def inspect(model, path):
    import torch
    from transformers import AutoModel, AutoTokenizer

    loaded = AutoModel.from_pretrained(model, attn_implementation="eager")
    inputs = AutoTokenizer.from_pretrained(model)(read(path, "text"), truncation=True, return_tensors="pt")
    with torch.no_grad():
        print(loaded.num_parameters(), len(loaded(**inputs, output_attentions=True).attentions))


def _conversations(model, *paths):
    import datasets
    from transformers import AutoTokenizer

    def convert(row):
        question = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
        return {"prompt": f"\n\nHuman: {question}\n\nAssistant:", "completion": " " + row["output"]}

    tables = [datasets.Dataset.from_json(path, cache_dir=tempfile.mkdtemp(dir=Path(path).parent)) for path in paths]
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer, *(table.map(convert, remove_columns=table.column_names) for table in tables)


def plan(model, path):
    tokenizer, rows = _conversations(model, path)
    rows.map(lambda batch: tokenizer(batch["prompt"], batch["completion"]), batched=True)


def _sft_trainer(model, path, scored):
    import torch
    import trl

    tokenizer, rows, held_out = _conversations(model, path, scored)
    arguments = trl.SFTConfig(
        tempfile.mkdtemp(dir=Path(path).parent),
        num_train_epochs=1,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=1,  # no padding
        activation_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        bf16=fastest_dtype() == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, eval_dataset=held_out, processing_class=tokenizer)

    def score():
        """The loss, and the replies that a stop rate is counted on."""
        trainer.evaluate()
        prompts = tokenizer(held_out["prompt"][:32], padding=True, padding_side="left", return_tensors="pt")
        trainer.model.generate(**prompts.to(trainer.model.device), max_new_tokens=128, do_sample=False, use_cache=True)

    return trainer, score


def evaluate(model, path):
    _sft_trainer(model, path, path)[1]()


def run(model, path, scored):
    trainer, score = _sft_trainer(model, path, scored)
    score()
    trainer.train()
    trainer.save_model()
    score()


def push(folder, repo_id):
    from huggingface_hub import HfApi

    HfApi().create_repo(repo_id, private=True, exist_ok=True)
    HfApi().upload_folder(repo_id=repo_id, folder_path=folder)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
