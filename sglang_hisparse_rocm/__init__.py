"""An SGLang plugin for fast, dependable HiSparse on AMD GPUs."""

__version__ = "0.1.0"
