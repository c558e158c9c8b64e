"""`swap`: any function or model, run with jaxconv in place of XLA's convolution."""
