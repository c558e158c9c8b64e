"""XLA's own convolution."""
