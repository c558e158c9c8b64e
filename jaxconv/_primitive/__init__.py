"""What JAX's transformations see."""
