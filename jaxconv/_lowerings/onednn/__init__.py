"""The oneDNN library inside jaxlib, which PyTorch calls too."""
