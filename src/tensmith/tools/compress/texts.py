"""Calibration data as text, which a tokenizer turns into a model's inputs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.files import quoted_path
from tensmith.runtime.program import Port
from tensmith.tools.compress.tokens import token_port

# Few models take fewer. A longer text is cut here.
MOST_TOKENS = 512


class Tokenizing:
    """`tokenizer` is a tokenizer.json, its folder, a tokenizer of either Hugging Face library, or a function."""

    def __init__(self, tokenizer: Any, ports: Sequence[Port]) -> None:
        if not (port := token_port(ports)):
            raise InputError('a tokenizer suits a model with an input of tokens, such as "input_ids"')
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = _loaded(Path(tokenizer))
        if not callable(encode := getattr(tokenizer, "encode", tokenizer)):
            raise InputError(f"the tokenizer must be a path or a tokenizer, not {quoted(type(tokenizer).__name__)}")
        self._encode, self._port = encode, port

    def feeds(self, text: str) -> dict[str, Any]:
        """A model of a fixed length gets padding, under a mask."""
        made, length = self._encode(text), (self._port.shape or ())[-1]
        ids = np.ravel(made["input_ids"] if isinstance(made, Mapping) else getattr(made, "ids", made))
        ids = ids[np.flatnonzero(getattr(made, "attention_mask", np.ones(len(ids))))]  # It may have been set to pad.
        if ids.dtype.kind not in "iu" or not len(ids):
            raise InputError(f"the tokenizer gives no token ids for {quoted(text)}")
        length = length if isinstance(length, int) else min(len(ids), MOST_TOKENS)
        padded = np.pad(ids[:length], (0, max(length - len(ids), 0))).astype(self._port.dtype)
        return {self._port.name: padded, "attention_mask": (np.arange(length) < len(ids)).astype(np.int64)}

    def read(self, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each line that is not blank is a sample."""
        try:
            with path.open(encoding="utf-8-sig") as lines:
                for number, line in enumerate(lines, 1):
                    if "\0" in line:
                        raise UnicodeError
                    if line.strip():
                        yield f"{quoted_path(path)}, line {number}", self.feeds(line.strip())
        except UnicodeError:
            raise InputError(f"the calibration text {quoted_path(path)} is not UTF-8; save it so") from None
        except OSError as error:
            raise InputError(f"cannot read {quoted_path(path)}: {error.strerror}") from None


def _loaded(path: Path) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError("reading a tokenizer needs its library: pip install 'tensmith[text]'") from None
    path = path / "tokenizer.json" if path.is_dir() else path
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library has no class for its errors.
        raise InputError(f"cannot read the tokenizer {quoted_path(path)}: {quoted(str(error))}") from None
    tokenizer.no_truncation()
    return tokenizer
