"""`generate` and `chat`."""

import os
import shutil

import pytest
import torch
import transformers

import tuneline
from support import cli, write_rows
from tuneline import UserError
from tuneline.engine.generation.generator import Generator
from tuneline.engine.generation.sampling import Completion

PROMPTS = ["The food was", "Why", "", "A much longer prompt than any of the others is"]


@pytest.mark.parametrize(("family", "beams"), [("llama", 1), ("llama", 3), ("mistral", 1), ("gemma2", 1)])
def test_a_batch_equals_stock_generation_one_at_a_time(tmp_path, tiny, family, beams):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(family))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(family))
    expected = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=8, num_beams=beams)
        expected.append(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
    file = write_rows(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    rows = tuneline.generate(tiny(family), input=file, max_new_tokens=8, beams=beams)
    assert [row["completion"] for row in rows] == expected


def test_sampling_follows_the_seed_and_its_limits(tiny):
    def write(**options):
        return tuneline.generate(tiny("gpt2"), "The food was", max_new_tokens=10, **options)

    assert write(temperature=1.5, seed=1) == write(temperature=1.5, seed=1) != write(temperature=1.5, seed=2)
    assert write(top_k=1) == write(top_p=1e-6) == write(temperature=0) == write()
    with pytest.raises(UserError, match="top_p must be"):
        write(top_p=2)
    with pytest.raises(UserError, match="no room"):
        tuneline.generate(tiny("gpt2"), "word " * 200)


@pytest.mark.parametrize("seed", range(6))
def test_what_is_streamed_is_what_is_returned_and_never_holds_a_stop_string(tiny, seed):
    options = {"max_new_tokens": 30, "temperature": 2.0, "seed": seed}
    whole, pieces = tuneline.generate(tiny("gpt2"), "The", **options), []
    stop = next(whole[at : at + 6] for at in range(20, len(whole)) if "\ufffd" not in whole[at : at + 6])
    text = tuneline.generate(tiny("gpt2"), "The", stop=stop, on_text=pieces.append, **options)
    assert text == "".join(pieces) == whole[: whole.index(stop)] and len(pieces) > 2


def test_chat_on_a_base_model_stops_before_speaking_for_the_user_and_sheds_old_turns(tiny, monkeypatch):
    conversation = tuneline.chat(tiny("gpt2"), "Be kind.", max_new_tokens=20)
    tokenizer, seen = conversation.generator.tokenizer, []
    script = tokenizer(" Yes.\n\nHuman: And you?").input_ids

    def generate_batch(self, requests, params, watch):
        seen.append(tokenizer.decode(requests[0].prompt_ids))
        length = next(length for length in range(1, len(script)) if watch(script[:length]))
        return [[Completion(script[:length])]]

    monkeypatch.setattr(Generator, "generate_batch", generate_batch)
    assert [conversation.say(f"Question {number}") for number in range(6)] == ["Yes."] * 6
    assert seen[1] == "Be kind.\n\nHuman: Question 0\n\nAssistant: Yes.</s>\n\nHuman: Question 1\n\nAssistant:"
    assert (
        seen[-1].startswith("Be kind.\n\nHuman: Question") and "Question 0" not in seen[-1] and "Question 4" in seen[-1]
    )
    assert max(len(tokenizer(prompt).input_ids) for prompt in seen) <= 96 - 20


def test_an_adapter_says_what_its_merged_model_says(tour):
    replies = [tuneline.chat(tour.model(stage), max_new_tokens=8).say("What is a cat?") for stage in ("dpo", "merge")]
    assert (
        replies[0]
        == replies[1]
        == tuneline.generate(tour.model("dpo"), "What is a cat?", as_chat=True, max_new_tokens=8)
    )


@pytest.mark.slow
def test_the_chat_command_answers_each_line(tour):
    done = cli("chat", tour.folder / "dpo", "--max-new-tokens", 4, input="Hello\n/reset\nHello\n/exit\nUnread\n")
    first, second = done.stdout.splitlines()
    assert first == second


@pytest.mark.slow
def test_no_progress_bar_erases_streamed_text_in_a_terminal(tiny):
    done = cli("generate", tiny("gpt2"), "The", env=os.environ | {"TTY_COMPATIBLE": "1", "TERM": "xterm"})
    assert done.stdout == tuneline.generate(tiny("gpt2"), "The") + "\n" and "\x1b" not in done.stderr


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 3}, {"temperature": 1.0, "seed": 3, "beams": 2}])
def test_a_prompts_result_does_not_depend_on_how_many_come_with_it(tmp_path, tiny, options):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    transformers.GenerationConfig(suppress_tokens=list(range(3, 650)), eos_token_id=2).save_pretrained(folder)
    alone = [tuneline.generate(folder, prompt, max_new_tokens=8, **options) for prompt in PROMPTS]
    for count in (3, 4):
        rows = tuneline.generate(folder, PROMPTS[::-1][:count], max_new_tokens=8, **options)
        assert [row["completion"] for row in rows] == alone[::-1][:count]


def test_a_prompt_given_twice_gets_two_samples(tiny):
    first, second = tuneline.generate(tiny("gpt2"), ["Why", "Why"], max_new_tokens=8, temperature=1.0, seed=0)
    assert first != second


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"top_k": 5, "seed": 1}, {"top_k": 5, "beams": 2}])
def test_the_callers_random_numbers_are_left_alone(tour, options):
    state = torch.get_rng_state()
    tuneline.generate(tour.model("dpo"), "The", max_new_tokens=3, **options)
    assert torch.equal(torch.get_rng_state(), state)
