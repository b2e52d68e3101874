"""The model card, written from the lock's public lineage alone. So it can hold no local path and no row of data."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from tuneline import storage
from tuneline.evaluation.verdicts import number
from tuneline.models.describe import auto_class, load_config
from tuneline.models.load import learned_rows, rows_of_adapter
from tuneline.models.locate import ADAPTER_CONFIG, ModelRef
from tuneline.models.quantize import SETTINGS
from tuneline.publish import LOCAL_MODEL
from tuneline.publish.licences import languages_of, licence_of
from tuneline.recipe.sweep import in_words, with_settings

_MARKUP = r"[\\`*\[\]<>|&#!~$]|(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word marks nothing
_TASKS = {
    "causal": "text-generation",
    "masked": "fill-mask",
    "sequence": "text-classification",
    "token": "token-classification",
    "seq2seq": "translation",
}


def write_card(folder: Path, lineage: dict[str, Any]) -> None:
    recipe, model = lineage["recipe"], ModelRef(str(folder))
    *_, name = stages = recipe["stages"]
    result, task = lineage["results"][name], _TASKS.get(model.metadata.get("head", ""))
    task = "summarization" if "summarization" in model.metadata.get("scoring", ()) else task
    adapter = model.read(ADAPTER_CONFIG)
    sources = list(dict.fromkeys(source for stage in stages.values() for source in _sources(stage)))
    datasets = list(filter(_on_hub, sources))
    base = _base(stages)
    title = f"{recipe['name']}-{name}"
    scored_on = [data.get("eval_source") or data["source"][0] for data in stages[name].get("data", [])]
    scored = scored_on[0] if len(scored_on) == 1 and _on_hub(scored_on[0]) else "custom"
    results = [EvalResult(task or "", scored, scored, metric, value) for metric, value in result["metrics"].items()]
    relation = "adapter" if adapter and adapter["base_model_name_or_path"] == base else "finetune"

    metadata = ModelCardData(
        library_name="peft" if adapter else "transformers",
        pipeline_tag=task,
        base_model=base,
        base_model_relation=relation if base else None,
        datasets=datasets or None,
        language=recipe.get("language") or languages_of(datasets) or None,
        tags=["tuneline", *dict.fromkeys(stage["kind"] for stage in stages.values())],
        model_name=title,
        eval_results=results or None,
    )
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_text(title)}",
        f"Made with tuneline. {_text(recipe['description'])}".strip(),
        "## Use",
        f"```python\n{_usage(model, task)}\n```",
        *_results(lineage),
        "## Lineage",
        _table(["Stage", "Kind", "From", "Data"], [_stage_row(name, lineage) for name in stages]),
        "## Licences",
        "What this model was made from sets the terms on which it may be used.",
        "\n".join(f"- {_text(line)}" for line in dict.fromkeys(_licences(base, stages, sources))),
        "## Reproduce",
        "The lock file beside this card pins the recipe, the revisions and the library versions. "
        "Put any local files that it names beside it, then run:",
        "```sh\ntuneline reproduce recipe.lock.yaml --out again\n```",
    ]
    storage.write_text(folder / "README.md", "\n\n".join(sections) + "\n")


def _text(value: object) -> str:
    """Anyone's words as plain text in Markdown."""
    return re.sub(_MARKUP, lambda match: f"&#{ord(match[0])};", " ".join(str(value).split()))


def _on_hub(place: str) -> bool:
    return not place.startswith(("./", "sample:", "stage:"))


def _sources(stage: dict[str, Any]) -> list[str]:
    return [source for data in stage.get("data", []) for source in data["source"]]


def _base(stages: dict[str, Any]) -> str | None:
    """The Hub model whose weights these descend from."""
    start = [*stages.values()][-1].get("model")
    while isinstance(start, str) and start.startswith("stage:"):
        start = stages[start.removeprefix("stage:")].get("model")
    return start if isinstance(start, str) and _on_hub(start) else None


def _licences(base: str | None, stages: dict[str, Any], sources: list[str]) -> Iterator[str]:
    if base:
        yield f"{base} (base model): {licence_of(base, 'model')}"
    for teacher in (stage["teacher"].partition("@")[0] for stage in stages.values() if "teacher" in stage):
        if _on_hub(teacher):
            yield f"{teacher} (teacher): {licence_of(teacher, 'model')}"
    for source in sources:
        if _on_hub(source):
            yield f"{source}: {licence_of(source, 'dataset')}"
        else:
            yield "Local data: not known" if source.startswith("./") else "tuneline's model-written samples: Apache-2.0"


def _stage_row(name: str, lineage: dict[str, Any]) -> list[str]:
    chosen = lineage["results"][name].get("chosen", {})
    stage = with_settings(lineage["recipe"]["stages"][name], chosen)
    model = stage.get("model", "")
    if isinstance(model, dict):
        model = f"fresh {model['type']} weights"
    start = "a local model" if model.startswith("./") else model
    method = [stage["kind"], stage.get("lora") and f"LoRA of rank {stage['lora']['r']}", stage.get("quantization")]
    method.append(chosen and f"with {in_words(chosen)} from a sweep")
    data = dict.fromkeys("local data" if source.startswith("./") else source for source in _sources(stage))
    return [name, ", ".join(filter(None, method)), start, ", ".join(data)]


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _results(lineage: dict[str, Any]) -> list[str]:
    rows = []
    for stage, result in lineage["results"].items():
        rival = result.get("baseline", {"metrics": {}})
        for metric, value in result["metrics"].items():
            baseline = f"{number(rival['metrics'][metric])} ({rival['name']})" if metric in rival["metrics"] else ""
            interval = " to ".join(map(number, result["intervals"][metric]))
            rows.append([stage, metric, number(result["before"][metric]), number(value), interval, baseline])
    header = ["Stage", "Metric", "Before", "After", "95% interval", "Baseline"]
    notes = [f"{stage}: {line}" for stage, result in lineage["results"].items() for line in result.get("findings", ())]
    return ["## Held-out results", _table(header, rows), *map(_text, notes)] if rows else []


def _usage(model: ModelRef, task: str | None) -> str:
    """A snippet for stock transformers."""
    settings = model.read("tokenizer_config.json") or {}
    config = (model.base() or model).read("config.json") or {}
    trust = ", trust_remote_code=True" * ("auto_map" in config)
    lines = [
        "import transformers",
        "",
        LOCAL_MODEL,
        f"tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL{trust})",
    ]
    text = json.dumps(settings.get("source_prefix", "") + "Hello there.")
    if settings.get("segment_words", settings.get("tokenizer_class") == "PhobertTokenizer"):
        lines.insert(1, "from pyvi import ViTokenizer")
        text = 'ViTokenizer.tokenize("Giảng viên rất nhiệt tình.")'
    if task is None:
        return "\n".join([*lines, f"print(tokenizer.tokenize({text}))"])

    options = trust
    if quantization := model.metadata.get("quantization"):
        arguments = ", ".join(f"{name}={value!r}" for name, value in SETTINGS[quantization].items())
        lines.append(f"quantized = transformers.BitsAndBytesConfig({arguments})  # the base that it was trained on")
        options += ", quantization_config=quantized"
    auto = auto_class(load_config(model), model.metadata["head"])
    has_tokens = bool(learned_rows(model))
    if has_tokens:
        lines[:1] = ["import peft", lines[0]]
        lines.append("adapter = peft.PeftConfig.from_pretrained(MODEL)")
    origin = "adapter.base_model_name_or_path, revision=adapter.revision" if has_tokens else "MODEL"
    lines.append(f"model = transformers.{auto.__name__}.from_pretrained({origin}{options})")
    if model.base() and model.file("generation_config.json"):
        settings_line = "model.generation_config = transformers.GenerationConfig.from_pretrained(MODEL)"
        lines.append(f"{settings_line}  # or the base's would count")
    if has_tokens:
        if rows_of_adapter(model, rows := load_config(model).get_text_config().vocab_size) > rows:
            lines.append("model.resize_token_embeddings(len(tokenizer))  # the adapter has the new rows")
        lines.append("model = peft.PeftModel.from_pretrained(model, MODEL)")
    if task == "text-generation":
        arguments = 'return_tensors="pt"' + ', **tokenizer.init_kwargs["chat_template_kwargs"]' * (
            "chat_template_kwargs" in settings
        )
        asking = [
            'messages = [{"role": "user", "content": "What makes a good morning?"}]',
            f"inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, {arguments})",
        ]
        continuing = ['inputs = tokenizer("A good morning begins", return_tensors="pt")']
        lines += [
            *(continuing if "clm" in model.metadata.get("scoring", ()) else asking),
            "output = model.generate(**inputs.to(model.device), max_new_tokens=40)",
            'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
        ]
    elif "reward" in model.metadata.get("scoring", ()):
        lines += [
            'messages = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "4."}]',
            'inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")',
            "print(model(**inputs.to(model.device)).logits.item())",
        ]
    elif task in ("translation", "summarization"):
        lines += [
            f'output = model.generate(**tokenizer({text}, return_tensors="pt").to(model.device), max_new_tokens=40)',
            "print(tokenizer.decode(output[0], skip_special_tokens=True))",
        ]
    elif thresholds := model.metadata.get("calibration", {}).get("thresholds"):
        lines += [
            f"thresholds = {[round(value, 4) for value in thresholds.values()]}  # chosen on the validation rows",
            f'scores = transformers.pipeline("{task}", model=model, tokenizer=tokenizer)({text}, top_k=None)',
            'print([each for each in scores if each["score"] >= thresholds[model.config.label2id[each["label"]]]])',
        ]
    else:
        text = 'f"This is a {tokenizer.mask_token} day."' if task == "fill-mask" else text
        lines.append(f'print(transformers.pipeline("{task}", model=model, tokenizer=tokenizer)({text}))')
    return "\n".join(lines)
