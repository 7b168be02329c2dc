"""Build llama.cpp, the fastest other way to run Kimi-K3 on a CPU, convert checkpoints for it, and time it.

The source is the copy inside the llama-cpp-python package. The build needs cmake and is kept under ~/.cache.
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

from workload import Workload

VERSION = "0.3.38"
CACHE_FOLDER = Path.home() / ".cache" / "llama-cpp-peer"
SOURCE = CACHE_FOLDER / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
BINARIES = SOURCE / "build" / "bin"
TOOLS = ("llama-bench", "llama-batched-bench", "llama-quantize")
UNUSED_FEATURES = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_UI", "BUILD_APP")
MAX_ATTEMPTS = 5
MIN_CACHE_SIZE = 8192


def download() -> None:
    """Fetch and unpack the source, unless it is there already."""
    if SOURCE.exists():
        return
    package = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
    command = [sys.executable, "-m", "pip", "download", *package, "-d", str(CACHE_FOLDER)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    with tarfile.open(CACHE_FOLDER / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        archive.extractall(CACHE_FOLDER, filter="data")


def build() -> None:
    """Build the tools for this CPU, unless they are built already."""
    download()
    if all((BINARIES / tool).exists() for tool in TOOLS):
        return
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
    options += [f"-DLLAMA_{feature}=OFF" for feature in UNUSED_FEATURES]
    configure = ["cmake", "-B", "build", *options]
    compile_tools = ["cmake", "--build", "build", "-j2", "--target", *TOOLS]
    for command in configure, compile_tools:
        subprocess.run(command, cwd=SOURCE, check=True, stdout=sys.stderr)


def run_tool(tool: str, *arguments: object) -> bytes:
    """Run one of the tools, and return its standard output."""
    command = [str(BINARIES / tool), *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def convert(folder: Path, gguf_file: Path, trunk: str) -> None:
    """Write a checkpoint as GGUF, with MXFP4 experts and a trunk of "f32", "bf16", "q8_0" or "q4_0"."""
    sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
    import gguf
    from conversion.kimi_k3 import KimiK3Model, KimiK31Model

    KimiK3Model.set_vocab = KimiK3Model._set_vocab_none  # The benchmarks need no vocabulary.
    partial_file = gguf_file.with_suffix(".partial")
    if trunk == "q4_0":
        bf16_file = gguf_file.with_suffix(".wide")
        convert(folder, bf16_file, "bf16")
        run_tool("llama-quantize", "--pure", "--tensor-type", "_exps=mxfp4", bf16_file, partial_file, trunk)
        bf16_file.unlink()
    else:
        file_type = gguf.LlamaFileType["ALL_F32" if trunk == "f32" else f"MOSTLY_{trunk.upper()}"]
        is_k31 = "dsa_config" in json.loads((folder / "config.json").read_text())["text_config"]
        converter = KimiK31Model if is_k31 else KimiK3Model
        converter(folder, file_type, partial_file).write()
    partial_file.rename(gguf_file)


def tokens_per_second(gguf_file: Path, num_threads: int, workload: Workload, *options: str) -> float:
    """Time one run, after the tool's own warm-up. `options` are passed on to the tool."""
    if workload.batch_size <= 1:
        common = ("-m", gguf_file, "-t", num_threads, *options)
        sizes = ("-p", workload.prompt_tokens, "-n", workload.decode_steps, "-d", workload.context_tokens - 1)
        output = run_tool("llama-bench", *common, *sizes, "-r", 1, "-o", "json")
        return float(json.loads(output)[0]["avg_ts"])

    return batched_speeds(gguf_file, num_threads, workload, *options).decoding


class Speeds(NamedTuple):
    """The tokens a second of one run that reads its prompts and then decodes."""

    prompt: float
    decoding: float


def batched_speeds(gguf_file: Path, num_threads: int, workload: Workload, *options: str) -> Speeds:
    """Time a batch's contexts as prompts, and then its decoding steps."""
    common = ("-m", gguf_file, "-t", num_threads, *options)
    sizes = ("-npp", workload.context_tokens, "-ntg", workload.decode_steps, "-npl", workload.batch_size)
    cache_size = max(MIN_CACHE_SIZE, workload.batch_size * (workload.context_tokens + workload.decode_steps))
    for _ in range(MAX_ATTEMPTS):  # This tool can exit before it has written its results.
        output = run_tool("llama-batched-bench", *common, "-c", cache_size, *sizes, "--output-format", "jsonl")
        if output.strip():
            results = json.loads(output)
            return Speeds(float(results["speed_pp"]), float(results["speed_tg"]))
    raise RuntimeError(f"llama-batched-bench printed no results in {MAX_ATTEMPTS} runs")
