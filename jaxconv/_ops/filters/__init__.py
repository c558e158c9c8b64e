"""Filters over arrays with no channel axes: the arithmetic behind SciPy's drop-ins."""
