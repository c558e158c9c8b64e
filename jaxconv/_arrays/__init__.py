"""The array operations that lowerings are made of."""
