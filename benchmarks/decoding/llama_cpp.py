"""llama.cpp, timed by its own llama-bench. That feeds random tokens, samples nothing and shows no output to check."""

import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.published.language_models import SMOL

Q4_0_BITS = 4.5  # A block of 32 weights has a 16-bit scale.


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{done.stderr[-2000:]}\nThis failed: {' '.join(map(str, command))}")
    return done.stdout


def build_setting(binaries: Path, name: str) -> str | None:
    settings = binaries.resolve().parent / "CMakeCache.txt"
    found = re.search(rf"^{name}:\w+=(.*)", settings.read_text() if settings.exists() else "", re.MULTILINE)
    return found and found[1]


def build_problem(binaries: Path) -> str | None:
    if missing := [name for name in ("llama-bench", "llama-quantize") if not (binaries / name).exists()]:
        return f"{binaries} has no {missing[0]}"
    if build_setting(binaries, "GGML_NATIVE") != "ON":
        return f"{binaries} is not the folder bin of a build with -DGGML_NATIVE=ON"
    return None


def gguf_file(binaries: Path, folder: Path) -> Path:
    """SmolLM2 with every matrix in Q4_0. Left alone, the quantizer would keep more bits for the embedding."""
    if not (path := folder / "smol-q4_0.gguf").exists():
        from huggingface_hub import snapshot_download

        weights = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        converter = Path(build_setting(binaries, "CMAKE_HOME_DIRECTORY"), "convert_hf_to_gguf.py")
        exact, unfinished = folder / "smol-f32.gguf", path.with_suffix(".part")
        output_of(sys.executable, converter, weights, "--outtype", "f32", "--outfile", exact)
        output_of(binaries / "llama-quantize", "--pure", "--token-embedding-type", "q4_0", exact, unfinished, "Q4_0")
        exact.unlink()
        unfinished.replace(path)
    return path


class LlamaCpp:
    def __init__(self, binaries: Path, model: Path, threads: int, flash_attention: str) -> None:
        self._command = [binaries / "llama-bench", "-m", model, "-t", threads, "-fa", flash_attention, "-o", "json"]
        self.weight_bytes = 0  # Known after the first timing.

    def seconds(self, *, past: int = 0, prompt: int = 0, steps: int = 0, repeats: int = 1) -> list[float]:
        """Of a prompt or of a mean step, after `past` tokens, for each repeat."""
        (result,) = json.loads(output_of(*self._command, "-d", past, "-p", prompt, "-n", steps, "-r", repeats))
        self.weight_bytes = result["model_size"]
        if (bits := 8 * self.weight_bytes / result["model_n_params"]) > 1.01 * Q4_0_BITS:
            raise SystemExit(f"llama.cpp's file has {bits:.2f} bits for a weight, so it is not all Q4_0.")
        return [nanoseconds / 1e9 / (steps or 1) for nanoseconds in result["samples_ns"]]
