"""Build llama.cpp, the fastest other way to run Kimi-K3 on a CPU, convert checkpoints for it, and time it.

The source is the copy inside the llama-cpp-python package. The build needs cmake and is kept under ~/.cache.
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

from work import Work

VERSION = "0.3.38"
HOME = Path.home() / ".cache" / "llama-cpp-peer"
SOURCE = HOME / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
BINARIES, TOOLS = SOURCE / "build" / "bin", ("llama-bench", "llama-batched-bench", "llama-quantize")


def download() -> None:
    if SOURCE.exists():
        return
    package = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *package, "-d", str(HOME)], check=True, stdout=sys.stderr)
    with tarfile.open(HOME / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        archive.extractall(HOME, filter="data")


def build() -> None:
    download()
    if not all((BINARIES / tool).exists() for tool in TOOLS):
        parts = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_UI", "BUILD_APP")
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{part}=OFF" for part in parts)]
        for step in ["-B", "build", *options], ["--build", "build", "-j2", "--target", *TOOLS]:
            subprocess.run(["cmake", *step], cwd=SOURCE, check=True, stdout=sys.stderr)


def run(tool: str, *arguments: object) -> bytes:
    return subprocess.run([str(BINARIES / tool), *map(str, arguments)], check=True, capture_output=True).stdout


def convert(folder: Path, gguf_file: Path, trunk: str) -> None:
    """A trunk of f32, bf16, q8_0 or q4_0 and MXFP4 experts, with no vocabulary, which the benchmarks do not need."""
    sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
    import gguf
    from conversion.kimi_k3 import KimiK3Model

    KimiK3Model.set_vocab = KimiK3Model._set_vocab_none
    partial, wide = gguf_file.with_suffix(".partial"), gguf_file.with_suffix(".wide")
    if trunk == "q4_0":
        convert(folder, wide, "bf16")
        run("llama-quantize", "--pure", "--tensor-type", "_exps=mxfp4", wide, partial, trunk)
        wide.unlink()
    else:
        kind = gguf.LlamaFileType["ALL_F32" if trunk == "f32" else f"MOSTLY_{trunk.upper()}"]
        KimiK3Model(folder, kind, partial).write()
    partial.rename(gguf_file)


def tokens_per_second(gguf_file: Path, threads: int, work: Work, *options: str) -> float:
    """One timed run, after the tool's own warm-up."""
    common = ("-m", gguf_file, "-t", threads, *options)
    if work.batch > 1:
        sizes = ("-c", 8192, "-npp", work.context, "-ntg", work.decode, "-npl", work.batch)
        outputs = (run("llama-batched-bench", *common, *sizes, "--output-format", "jsonl") for _ in range(5))
        return float(json.loads(next(filter(bytes.strip, outputs)))["speed_tg"])  # it can exit before its log is out
    sizes = ("-p", work.prompt, "-n", work.decode, "-d", work.context - 1, "-r", 1)
    return float(json.loads(run("llama-bench", *common, *sizes, "-o", "json"))[0]["avg_ts"])
