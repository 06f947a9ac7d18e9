"""Damaged models must give a result or a clear error, and never a crash or a hang."""
