"""Tests use no network and no cache of the user's, and one thread each, so that two can run side by side."""

import gc
import os

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
os.environ.pop("HF_TOKEN", None)

import pytest
import torch
from filelock import FileLock

import support


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["TUNELINE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("gpt2")` is the folder of a small model with random weights and a tokenizer."""
    return support.TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def tour(tmp_path_factory):
    """The bundled tour, run once. Tests must not change it."""
    import tuneline

    shared = (
        tmp_path_factory.getbasetemp().parent if "PYTEST_XDIST_WORKER" in os.environ else tmp_path_factory.getbasetemp()
    )
    with FileLock(shared / "tour.lock"):
        return tuneline.run("tour", shared / "tour")


def pytest_collection_finish():
    gc.freeze()  # or each stage's collections would walk all the libraries' objects


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
