"""Every write and copy of a C4 row that SGLang would aim at a logical slot or a packed page."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def aim_compressor(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Once a forward, for all layers. A decode graph records this, so replays see the new slots.

    The indexer keeps a key for every logical entry, so `core.c4_out_loc` stays as it is.
    """
    core, pool = original(self, *args, **kwargs), self.token_to_kv_pool.c4_kv_pool
    if _is_unified(pool) and core.c4_out_loc is not None:
        core.unified.c4_out_loc = pool.rows_to_write(core.c4_out_loc)
    return core


def swap_in(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """In this method, the flag only chooses between the packed and the linear kernel."""
    if not _is_unified(self.mem_pool_device):
        return original(self, *args, **kwargs)
    self.is_dsv4_hisparse = False
    try:
        return original(self, *args, **kwargs)
    finally:
        self.is_dsv4_hisparse = True


def back_up(
    original: Callable[..., None],
    self: Any,
    device_pool: Any,
    host_indices: Any,
    device_indices: Any,
    io_backend: str,
) -> None:
    if not _is_unified(device_pool):
        return original(self, device_pool, host_indices, device_indices, io_backend)
    _copy(self.device_ptrs, self.data_ptrs, device_indices, host_indices, device_pool.row_bytes)


def load(
    original: Callable[..., None],
    self: Any,
    device_pool: Any,
    host_indices: Any,
    device_indices: Any,
    layer_id: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    if not _is_unified(device_pool):
        return original(self, device_pool, host_indices, device_indices, layer_id, *args, **kwargs)
    layer = slice(layer_id, layer_id + 1)
    layers = self.data_ptrs[layer], self.device_ptrs[layer]
    _copy(*layers, host_indices, device_indices, device_pool.row_bytes)


def _copy(sources: Any, targets: Any, source_rows: Any, target_rows: Any, row_bytes: int) -> None:
    """The pointer tables hold the host's layers as the device addresses them."""
    from sglang.srt.mem_cache import memory_pool_host

    if len(source_rows):
        memory_pool_host.transfer_kv_all_layer_mla(
            src_layers=sources,
            dst_layers=targets,
            src_indices=source_rows.long(),
            dst_indices=target_rows.long(),
            item_size=row_bytes,
            num_layers=len(sources),
        )


def _is_unified(pool: Any) -> bool:
    return hasattr(pool, "rows_to_write")  # importing its class here would import SGLang
