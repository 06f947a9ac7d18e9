"""Runs compiled programs. Imports no compiler stage."""
