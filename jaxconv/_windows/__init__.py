"""The engines of the windowed operations that are no convolution: pools and filters."""
