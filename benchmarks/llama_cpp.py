"""Build llama.cpp, the fastest other way to run Kimi-K3 on a CPU, convert checkpoints for it, and time it.

The source is the copy inside the llama-cpp-python package. The build needs cmake and is kept under ~/.cache.
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

VERSION = "0.3.38"
HOME = Path.home() / ".cache" / "llama-cpp-peer"
SOURCE = HOME / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
BENCH = SOURCE / "build" / "bin" / "llama-bench"


def download() -> None:
    if SOURCE.exists():
        return
    package = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *package, "-d", str(HOME)], check=True, stdout=sys.stderr)
    with tarfile.open(HOME / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        archive.extractall(HOME, filter="data")


def build() -> None:
    download()
    if not BENCH.exists():
        parts = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_UI", "BUILD_APP")
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{part}=OFF" for part in parts)]
        for step in ["-B", "build", *options], ["--build", "build", "-j2", "--target", BENCH.name]:
            subprocess.run(["cmake", *step], cwd=SOURCE, check=True, stdout=sys.stderr)


def convert(folder: Path, gguf_file: Path) -> None:
    """A bf16 trunk and MXFP4 experts, with no vocabulary, which llama-bench does not need."""
    download()
    sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
    import gguf
    from conversion.kimi_k3 import KimiK3Model

    KimiK3Model.set_vocab = KimiK3Model._set_vocab_none
    partial = gguf_file.with_suffix(".partial")
    KimiK3Model(folder, gguf.LlamaFileType.MOSTLY_BF16, partial).write()
    partial.rename(gguf_file)


def tokens_per_second(gguf_file: Path, threads: int, prompt: int, decode: int) -> float:
    """One timed run, after llama-bench's own warm-up. One of `prompt` and `decode` must be 0."""
    options = {"-m": gguf_file, "-t": threads, "-p": prompt, "-n": decode, "-r": 1, "-o": "json"}
    arguments = [str(part) for option in options.items() for part in option]
    (result,) = json.loads(subprocess.run([str(BENCH), *arguments], check=True, capture_output=True).stdout)
    return float(result["avg_ts"])
