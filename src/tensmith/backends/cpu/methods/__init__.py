"""The ways to run a product or a convolution."""
