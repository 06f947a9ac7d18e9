"""The files that people download: quantized, fused, 4-bit, language models and trees."""
