"""lax's general convolution, for `compat.lax` and for `swap`."""
