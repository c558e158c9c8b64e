"""One or two channels as a wide GEMM, with a banded matrix."""
