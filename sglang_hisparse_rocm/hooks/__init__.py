"""Thin glue between SGLang and the plugin. `plugin.py` lists the features."""
