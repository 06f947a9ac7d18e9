"""Faces that let programs written for other runtimes use Tensmith."""
