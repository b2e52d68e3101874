"""Time predict, embed and generate beside the stock ways, loading included, and print a Markdown table.

python benchmarks/inference.py CLASSIFIER REVIEWS PROMPTS

REVIEWS is a file with a `text` column and PROMPTS one with `instruction`. Each stock way gets the batch size and the
precision that are fastest on a part of the texts.
"""

import itertools
import random
import sys
import time
from functools import partial

import tuneline
from tuneline.inference.inputs import read_inputs

GPT2, MINILM = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"


def seconds(work, *arguments):
    started = time.perf_counter()
    list(work(*arguments))
    return time.perf_counter() - started


def stock_predict(model, texts, batch, dtype):
    from transformers import pipeline

    from tuneline.models.locate import locate_model

    length = locate_model(model).notes["scoring"]["classification"]["max_length"]
    return pipeline("text-classification", model, dtype=dtype)(
        texts, batch_size=batch, truncation=True, max_length=length
    )


def stock_embed(texts, batch, dtype):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM, model_kwargs={"dtype": dtype}).encode(texts, batch_size=batch)


def stock_generate(texts, batch, dtype):
    from transformers import pipeline

    writer = pipeline("text-generation", GPT2, dtype=dtype)
    writer.tokenizer.pad_token, writer.tokenizer.padding_side = writer.tokenizer.eos_token, "left"
    return writer(texts, batch_size=batch, max_new_tokens=50, do_sample=False)


def compare(name, texts, ours, stock, batches, dtypes, trial):
    settings = list(itertools.product(batches, dtypes))
    for warm_up in (ours, lambda texts: stock(texts, *settings[0])):  # imports and the disk's cache
        list(warm_up(texts[:1]))
    best = min(settings, key=lambda setting: seconds(stock, texts[:trial], *setting)) if settings[1:] else settings[0]
    for part in (texts[:1], texts):
        mine, theirs = seconds(ours, part), seconds(stock, part, *best)
        setting = f"{best[1]}, batch {best[0]}"
        print(f"| {name} | {len(part):,} | {mine:.1f} s | {theirs:.1f} s | {setting} | {theirs / mine:.2f}x |")


def sample(path, column, count):
    return random.Random(0).sample([row["text"] for row in read_inputs((), path, column)], count)


def main(classifier, reviews, prompts):
    reviews, prompts = sample(reviews, "text", 1000), sample(prompts, "instruction", 64)
    print("| Command | Texts | tuneline | Stock | Its best setting | tuneline is |\n" + "| --- " * 6 + "|")
    ours, stock = partial(tuneline.predict, classifier), partial(stock_predict, classifier)
    compare("predict", reviews, ours, stock, (1, 8, 32), ("float32", "bfloat16"), 32)
    compare("embed", reviews, partial(tuneline.embed, MINILM), stock_embed, (8, 32), ("float32",), 64)
    compare("generate", prompts, partial(tuneline.generate, GPT2), stock_generate, (64,), ("float32",), 64)


if __name__ == "__main__":
    main(*sys.argv[1:])
