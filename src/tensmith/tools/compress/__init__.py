"""Smaller and faster models: calibrate, quantize, prune, fit."""
