"""Measures the plugin beside stock SGLang."""
