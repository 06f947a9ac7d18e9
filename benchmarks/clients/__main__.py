"""Runs packages written for ONNX Runtime through `tensmith exec`, unedited, and checks that their answers stay."""

import sys

from benchmarks.clients import programs
from benchmarks.common import parser_with_models, print_machine
from benchmarks.drop_in import compare

PROGRAMS = {
    "magika": ("magika, 50 files", programs.magika),
    "rapidocr": ("rapidocr, a page of a new size", programs.rapidocr),
    "silero": ("silero-vad, a recording at two rates", programs.silero_vad),
    "piper": ("piper, four sentences", programs.piper),
}


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS), metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - set(PROGRAMS):
        parser.error(f"unknown program {', '.join(sorted(unknown))}")
    folder = arguments.models.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if "silero" in arguments.names and not (folder / "speech.npy").exists():
        programs.record_speech(folder / "speech.npy")
    agreed = compare(dict(PROGRAMS[name] for name in arguments.names), folder, arguments.rounds)
    print_machine(["tensmith", "onnxruntime", "magika", "rapidocr", "silero-vad", "piper-tts"])
    return int(not agreed)


if __name__ == "__main__":
    sys.exit(main())
