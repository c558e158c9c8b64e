"""From the arguments of `compat.ndimage` to the filters of `_ops`."""
