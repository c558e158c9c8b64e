"""Reading images between their pixels: deformable convolution, and sampling on a grid."""
