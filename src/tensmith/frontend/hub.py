"""Models named hf://owner/repo/path/file.onnx, fetched into Hugging Face's cache."""

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.files import quoted_path

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


def download(address: str, beside: str | None = None) -> Path:
    """Fetches the model at `address`, or the file that `beside` names relative to that model."""
    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        raise ModelError(f"{quoted_path(address)} names no file; write hf://owner/repo/path/file.onnx")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UnsupportedError("hf:// models need huggingface_hub: pip install 'tensmith[hub]'") from error
    file = parts["file"]
    if beside is not None:
        file = posixpath.normpath(posixpath.join(posixpath.dirname(file), beside))
    revision = unquote(parts["revision"]) if parts["revision"] else None
    try:
        return Path(hf_hub_download(parts["repo"], file, revision=revision))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        cause = quoted(" ".join(str(error).split()), limit=240)
        raise ModelError(f"cannot fetch {quoted_path(file)} from {quoted(parts['repo'])}: {cause}") from error
