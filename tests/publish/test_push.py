"""The real Hub client against a stand-in."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module

import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import HfApi, constants

import tuneline
from publish.stand_in import TOKEN, Repo, StandIn
from support import cli, quick, write_recipe
from tuneline import UserError
from tuneline.hub import pin_revision
from tuneline.models.locate import ModelRef


@pytest.fixture
def hub(monkeypatch):
    server = StandIn()
    for name, value in {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(import_module("tuneline.publish.push"), "_PAUSES", (0, 0))
    yield server
    server.shutdown()
    server.server_close()


def test_one_private_commit_holds_the_allowed_files_and_no_local_path(tmp_path, tour, hub):
    stage = shutil.copytree(tour.folder / "classify", tmp_path / "classify")
    for stray in (".env", "optimizer.pt", "rows.csv", "secrets.py", "secrets.json"):
        (stage / "model" / stray).write_text("private")
    assert tuneline.push(stage, "me/model") == f"{hub.url}/me/model"
    repo = hub.repos["me/model"]
    assert (repo.private, repo.commits) == (True, 1)
    assert repo.files.keys() == {path.name for path in tour.model("classify").iterdir()} - {"trained_rows.npy"}
    assert not [name for name, data in repo.files.items() if str(tour.folder.parent).encode() in data]
    assert b'MODEL = "me/model"' in repo.files["README.md"]


def test_visibility_is_never_a_surprise(tour, hub):
    hub.repos |= {"me/open": Repo(private=False), "me/closed": Repo(private=True)}
    with pytest.raises(UserError, match=r"is public\. Pass --public"):
        tuneline.push(tour.folder / "sft", "me/open")
    with pytest.raises(UserError, match="would show its history"):
        tuneline.push(tour.folder / "sft", "me/closed", public=True)
    assert not hub.repos["me/open"].files and not hub.repos["me/closed"].files
    tuneline.push(tour.folder / "sft", "me/new", public=True)
    assert not hub.repos["me/new"].private


def test_files_that_would_shadow_the_model_go_in_the_same_commit(tour, hub):
    stale = [
        "adapter_config.json",
        "adapter_model.safetensors",
        "pytorch_model.bin",
        "model.safetensors.index.json",
        "vocab.txt",
    ]
    hub.repos["me/model"] = repo = Repo(True, dict.fromkeys([*stale, ".gitattributes", "paper.pdf"], b"old"))
    tuneline.push(tour.folder / "dpo", "me/model")  # an adapter on a local base, so it arrives merged
    assert repo.commits == 1 and not repo.files.keys() & set(stale)
    assert repo.files.keys() >= {".gitattributes", "paper.pdf", "model.safetensors", "recipe.lock.yaml"}


@pytest.mark.slow
def test_an_adapter_on_a_quantized_base_arrives_merged_in_fp32(tmp_path, tiny, hub):
    stage = quick("sft", tiny("llama", dtype=torch.bfloat16), "sample:instructions", lora={}, quantization="4bit")
    tuneline.push(tuneline.run(write_recipe(tmp_path, only=stage), tmp_path / "run").folder / "only", "me/model")
    weights = safetensors.torch.load(hub.repos["me/model"].files["model.safetensors"])
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


@pytest.mark.parametrize(
    "fault", [("/commit/", 429), ("/commit/", "drop"), ("/repos/create", 503), ("/blobs/", "drop")]
)
def test_a_passing_fault_is_retried(tour, hub, fault):
    hub.faults.append(fault)
    tuneline.push(tour.folder / "sft", "me/model")
    assert not hub.faults and hub.repos["me/model"].commits == 1


@pytest.mark.parametrize(
    ("token", "fault", "message"),
    [
        ("", None, "no Hub token"),
        ("hf_wrong", None, r"refused the token \(HTTP 401\)"),
        (TOKEN, 429, "too many requests"),
        (TOKEN, "drop", "connection to the Hub failed"),
    ],
)
def test_a_lasting_fault_is_named_and_publishes_nothing(tour, hub, monkeypatch, tmp_path, token, fault, message):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "none"))
    hub.faults += [("/commit/", fault)] * 9 * bool(fault)
    with pytest.raises(UserError, match=message) as refusal:
        tuneline.push(tour.folder / "sft", "me/model")
    assert "hf_" not in str(refusal.value) and not any(repo.files for repo in hub.repos.values())


def test_a_file_is_absent_only_when_the_hub_says_so_and_is_asked_for_once(tmp_path, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    hub.repos["me/model"] = repo = Repo(False, {"modules.json": b"[]"})
    model = ModelRef("me/model", repo.sha)
    hub.faults += [("modules.json", 403)]
    with pytest.raises(UserError, match=r"HTTP 403 for modules\.json"):
        model.read("modules.json")
    assert model.read("modules.json") == []

    hub.faults += [("mirrored.json", 404)]  # without the Hub's headers
    assert model.read("mirrored.json") is None and model.read("missing.json") is None
    hub.faults[:] = [(".json", 403)]
    assert model.read("mirrored.json") is None and model.read("missing.json") is None and hub.faults


STRANGER = """
import sys, torch, transformers
sys.modules["tuneline"] = sys.modules["tuneline_models"] = None
logits = {}
for name, auto in zip(sys.argv[2::2], sys.argv[3::2]):
    model = getattr(transformers, auto).from_pretrained(name, trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=True)
    logits[name] = model(tokenizer("Hello", return_tensors="pt").input_ids).logits
torch.save(logits, sys.argv[1])
"""


@pytest.mark.slow
def test_a_stranger_loads_each_kind_of_model_by_its_id(tmp_path, tiny, tour, hub):
    def environment(home):
        return os.environ | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / home),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
        }

    hub.repos["someone/base"] = Repo(
        False, {path.name: path.read_bytes() for path in (tmp_path / tiny("gpt2")).iterdir()}
    )
    chats = {"source": "sample:instructions", "eval_limit": 2}
    recipe = write_recipe(
        tmp_path,
        full=quick("sft", "someone/base", chats),
        adapter=quick("sft", "someone/base", chats, lora={"r": 2}),
        classifier=quick("classification", tiny("bert"), "sample:reviews", lora={"r": 2}),
    )
    cli("run", recipe, "--out", tmp_path / "run", env=environment("mine"))
    assert hub.repos["someone/base"].sha in (tmp_path / "run" / "recipe.lock.yaml").read_text() and len(hub.repos) == 1
    folders = {name: tmp_path / "run" / name / "model" for name in ("full", "adapter", "classifier")} | {
        "ours": tour.model("dpo")
    }
    autos = dict.fromkeys(folders, "AutoModelForCausalLM") | {"classifier": "AutoModelForSequenceClassification"}
    for name, folder in folders.items():
        cli("push", folder.parent, f"me/{name}", env=environment("mine"))
    assert (
        "adapter_config.json" in hub.repos["me/adapter"].files
        and b"base_model_relation: adapter" in hub.repos["me/adapter"].files["README.md"]
    )

    arguments = [part for name in folders for part in (f"me/{name}", autos[name])]
    subprocess.run(
        [sys.executable, "-c", STRANGER, tmp_path / "logits.pt", *arguments], env=environment("empty"), check=True
    )
    for name, folder in folders.items():
        ids = transformers.AutoTokenizer.from_pretrained(folder)("Hello", return_tensors="pt").input_ids
        if name == "adapter":
            model = transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
            model.load_adapter(str(folder))
        else:
            model = getattr(transformers, autos[name]).from_pretrained(folder)
        torch.testing.assert_close(
            torch.load(tmp_path / "logits.pt")[f"me/{name}"], model(ids).logits, atol=1e-5, rtol=0
        )
    assert (
        cli("generate", "me/adapter", "Hello", env=environment("empty")).stdout
        == cli("generate", folders["adapter"], "Hello", env=environment("mine")).stdout
    )


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("server error (503 Service Unavailable)", None),
        ("client error (403 Forbidden)", r"refused the token \(HTTP 403"),
    ],
)
def test_xet_s_errors_are_read_too(tour, hub, monkeypatch, answer, message):
    commit, faults = HfApi.create_commit, [ConnectionError(f"Network error: Request error: HTTP status {answer}")]

    def failing_once(*args, **kwargs):
        if faults:
            raise faults.pop()
        return commit(*args, **kwargs)

    monkeypatch.setattr(HfApi, "create_commit", failing_once)
    with pytest.raises(UserError, match=message) if message else nullcontext():
        tuneline.push(tour.folder / "sft", "me/model")
    assert hub.repos["me/model"].commits == (message is None)


def test_a_busy_hub_is_not_a_missing_model(tmp_path, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    hub.repos |= {"me/cached": Repo(False), "me/new": Repo(False)}
    known = pin_revision("me/cached", None, "model")
    hub.faults += [("/api/models/", 429)] * 2
    assert pin_revision("me/cached", None, "model") == known
    with pytest.raises(UserError, match="HTTP 429 for me/new; try again later"):
        pin_revision("me/new", None, "model")
