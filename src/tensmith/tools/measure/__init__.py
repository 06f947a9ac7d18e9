"""Verifying, benchmarking, profiling and describing models."""
