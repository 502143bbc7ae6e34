import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

# Without a GPU, Triton's interpreter runs the GPU's kernels. It must be chosen before Triton is imported.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")


def _corpus(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to run the tests on that corpus")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def an4():
    return _corpus("AN4")


@pytest.fixture(scope="session")
def librispeech():
    return _corpus("LIBRISPEECH")


@pytest.fixture(scope="session")
def llms(tmp_path_factory):
    from small_models import save_llm

    class SavedOnDemand(dict):
        def __missing__(self, family):
            return self.setdefault(family, save_llm(tmp_path_factory.mktemp(family), family))

    return SavedOnDemand()


@pytest.fixture(scope="session")
def speech():
    """Three seconds with a changing spectrum and level."""
    import numpy as np

    time = np.arange(48123) / 16000
    wave = np.sin(2 * np.pi * (200 + 400 * time) * time) * np.sin(7 * time) ** 2
    return (0.3 * wave + np.random.default_rng(0).normal(0.01, 0.02, len(time))).astype(np.float32)


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    from small_models import save_transformers_encoder

    kinds = {"a": ("wav2vec2", False), "b": ("hubert", True), "c": ("wavlm", True)}
    return {name: save_transformers_encoder(tmp_path_factory.mktemp(name), *kind) for name, kind in kinds.items()}


@pytest.fixture(scope="session")
def built(tmp_path_factory, llms, encoders):
    """A recipe on the tone corpus that run.sh has taken through all ten stages. Tests that change it take a copy."""
    from tone_recipe import ToneRecipe

    recipe = ToneRecipe.create(tmp_path_factory.mktemp("built") / "my recipe", llms["qwen2"], encoders)
    recipe.output = recipe.run_sh("--nj", 2)
    assert recipe.output.ok
    return recipe


@pytest.fixture
def recipe(built, tmp_path):
    return built.copy_to(tmp_path / "copy")
