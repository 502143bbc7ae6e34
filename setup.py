"""Dependencies, and the recipes that the wheel carries."""

import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# On Python 3.11 only ESPnet 202511 installs, and pip would pair torchaudio with a torch that it can't load.
REQUIRES = [
    "espnet>=202511,<202700",
    "espnet-s3prl>=2026.5",
    "torch>=2.11,<2.15,!=2.12.*; python_version >= '3.12'",
    "torch>=2.11,<2.12; python_version < '3.12'",
    "torchaudio>=2.11,<2.12; python_version >= '3.12'",
    "torchaudio==2.11.0; python_version < '3.12'",
    "transformers>=5,<6",
    "peft>=0.18,<1",
    "typeguard>=4,<4.8",  # 4.8 breaks ESPnet.
    "numpy>=2,<2.5",  # Newer ones pull in a numba beta, which breaks librosa.
    "httpx2<2.19",  # With a large HF_HUB_ETAG_TIMEOUT, 2.19 raises OverflowError in every model download.
    "av>=15",
    "filelock",
    "fsspec",
    "huggingface-hub>=1",
    "jinja2>=3",
    "kaldiio>=2.18",
    "matplotlib>=3.8",
    "numba>=0.61",
    "protobuf",
    "psutil",
    "pyarrow>=15",
    "pydantic>=2.7,<3",
    "pyyaml>=6",
    "rapidfuzz>=3",
    "regex",
    "requests>=2.32",
    "safetensors>=0.4",
    "scipy",
    "sentencepiece>=0.2",
    "soundfile>=0.13",
    "soxr>=0.5",
    "submitit>=1.5",
    "tensorboard",
    "tokenizers",
    "tqdm",
    "urllib3>=2",  # Earlier versions accept a truncated response.
]
EXTRAS = {
    "demo": ["piper-tts>=1.3,<2"],
    "test": ["pytest", "hypothesis"],
    "lint": ["ruff", "mypy", "import-linter", "types-PyYAML", "types-tqdm", "types-psutil"],
}


class BuildWithRecipes(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            made_by_runs = shutil.ignore_patterns("data", "dump", "exp", "downloads", "__pycache__")
            shutil.copytree("egs2", Path(self.build_lib, "espnet_ext", "egs2"), ignore=made_by_runs, dirs_exist_ok=True)


setup(
    packages=find_packages(include=["espnet_ext*"]),
    package_data={"": ["py.typed", "*.sh", "*.html", "*.tsv"]},
    install_requires=REQUIRES,
    extras_require=EXTRAS,
    cmdclass={"build_py": BuildWithRecipes},
)
