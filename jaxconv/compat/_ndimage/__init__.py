"""How the filters of `compat.ndimage` are checked and computed."""
