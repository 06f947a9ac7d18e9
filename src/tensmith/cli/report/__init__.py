"""The pages that `--html` writes."""
