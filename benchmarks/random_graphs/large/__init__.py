"""Graphs with layers large enough for the fast methods, held to the promises about arithmetic on hostile inputs."""
