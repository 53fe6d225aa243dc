"""Runs SGLang's real argument checks on a command line, and leaves the process as it was."""

import contextlib
import json
import os
import sys
from unittest import mock

from support import MODELS


def write_model(folder, base, **changes):
    """A tiny model's config.json with some fields changed."""
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((MODELS / base / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@contextlib.contextmanager
def isolated(env=None):
    """Resolving arguments writes to the environment, caches it, and reconfigures logging."""

    def forget():
        for name, module in list(sys.modules.items()):
            if name.startswith("sglang.") and name.endswith(("unified_kv_gate", "env_gate")):
                for value in vars(module).values():
                    getattr(value, "cache_clear", lambda: None)()

    with (
        mock.patch.dict(os.environ, env or {}),
        mock.patch("logging.basicConfig"),
        mock.patch.object(sys, "excepthook", sys.excepthook),
    ):
        forget()
        try:
            yield
        finally:
            forget()


def check_argv(argv, env=None, check=None):
    """The arguments as a launcher holds them just before it spawns the scheduler."""
    from sglang.srt.server_args import prepare_server_args

    with isolated(env):
        arguments = prepare_server_args([str(word) for word in argv])
        if hasattr(arguments, "resolve_once"):
            arguments.resolve_once()
        (check or type(arguments).check_server_args)(arguments)
        return arguments


def resolved(arguments):
    from sglang_hisparse_rocm.hooks.server_args import adapter

    return adapter._resolved(arguments)


@contextlib.contextmanager
def published(arguments):
    """As a spawned scheduler has them."""
    from sglang.srt import runtime_context

    with runtime_context.get_context().override_server_args():  # restores what was published
        runtime_context.publish(arguments, role="scheduler")
        yield
