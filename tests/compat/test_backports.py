"""Each backport must be in place exactly where the installed release shows its fault.

To test another release, put it first on PYTHONPATH.
"""

import ast
import functools
import json
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from rigs import decode_and_check
from scheduler_parts import scheduler_around, server_settings, with_first_token
from support import MODELS, ROOT, run_python

from sglang_hisparse_rocm.compat.backports import fused_kv_write, retraction
from sglang_hisparse_rocm.compat.backports.backport import uses
from sglang_hisparse_rocm.compat.source import sglang_code
from sglang_hisparse_rocm.patching.patch import stock
from sglang_hisparse_rocm.system.installed import package_dir


@pytest.fixture
def new_rig(sglang_loaded, device):
    from sglang_hisparse_rocm.harness.rig import Rig

    return functools.partial(Rig, device)


def is_patched(function):
    return stock(function) is not function


def test_only_code_counts_as_a_fix():
    class Fixed:
        def method(self, pools):
            return [pool.translate_to_device() for pool in pools]

    def unfixed():
        """Ought to translate_to_device."""
        return "translate_to_device"

    assert uses(Fixed, "to_device")
    assert not uses(unfixed, "to_device")
    assert uses(json, "JSONDecoder")


def test_every_fused_write_on_gfx950_gets_device_slots():
    script = run_python(
        "from fused_write_on_gfx950 import main; main()",
        env={"SGLANG_USE_AITER": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
        cwd=ROOT / "tests" / "helpers",
    )
    assert script.returncode == 0, script.stderr
    by_kernel = json.loads(script.stdout.splitlines()[-1])
    attention = sglang_code("srt/models/deepseek_common/attention_forward_methods/*.py")
    called = {ast.unparse(call.func) for call in attention.find("_()")}
    assert set(by_kernel) == {name for name in called if name.endswith("_and_cache_mla")}

    logical, on_device = [70, 0, 200], [130, 0, 65]
    for slots in by_kernel.values():
        assert slots["hisparse"] == on_device
        assert slots["dense"] == logical
        assert slots["stock"] == (logical if slots["patched"] else on_device)


@pytest.mark.parametrize("where", ["_fused_bmm_rope_cat_and_cache", "forward", "_shared_helper"])
def test_a_build_that_translates_for_the_bmm_kernel_is_not_translated_again(where):
    def module_that_translates_in(*names):
        module = ModuleType("forward_mla_rocm")
        for name in names:
            exec(f"def {name}(pool): pool.translate_loc_to_hisparse_device()", vars(module))
        return module

    is_needed, first_fix = fused_kv_write._passes_logical_slots_to_bmm, "_fused_rope_cat_and_cache"
    assert is_needed(module_that_translates_in(first_fix))
    assert not is_needed(module_that_translates_in(first_fix, where))


def test_v4_copies_partial_pages_with_a_kernel_that_takes_rocms_tensors(new_rig):
    from sglang.srt.mem_cache import memory_pool_host

    from sglang_hisparse_rocm.ops import jit

    (source,) = package_dir("sglang").rglob("hisparse.cuh")
    rejects_rocm = "device.set_options<kDLCUDA>" in source.read_text()
    assert is_patched(memory_pool_host.transfer_cache_dsv4_mla) == rejects_rocm

    with new_rig(kind="v4") as rig, mock.patch.object(jit, "load", wraps=jit.load) as load:
        batch = [rig.admit(4 * 150), rig.admit(4 * 30, direct=True), rig.admit(601, direct=True)]
        assert decode_and_check(rig, batch, steps=8) == 0
    assert any(call.args[0] == "transfer.cu" for call in load.mock_calls) == rejects_rocm


def entries_gathered_by_v4s_prefill(rig, req, choose):
    """As two layers of a forward would list them. `choose` picks our method or stock's."""
    from sglang.srt.layers.attention.dsv4.sparse_prefill_utils import SparsePrefillChunkCache
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    from sglang_hisparse_rocm.compat.release import row_of

    length, page = len(req.origin_input_ids), rig.shape.page_tokens
    chunk = object.__new__(SparsePrefillChunkCache)
    vars(chunk).update(num_reqs=1, num_qo_tokens=1, max_seq_len=length, compressed={})
    tensors = {"seq_lens": [length], "query_start_loc": [0, 1], "swa_offsets": [0, 0]}
    for name, values in (tensors | {"swa_token_ids": []}).items():
        setattr(chunk, name, torch.tensor(values, dtype=torch.int32, device=rig.device))
    pages = rig.request_pool.req_to_token[row_of(req), :length:page][None] // page
    backend = SimpleNamespace(token_to_kv_pool=rig.allocator.get_kvcache())
    with forward_context(ForwardContext(attn_backend=backend)):
        for _ in range(2):
            if hasattr(chunk, "ensure_c4"):
                choose(SparsePrefillChunkCache.ensure_c4)(chunk, pages, page // 4)
                slots = chunk.c4_flat_token_ids
            else:
                gather = choose(SparsePrefillChunkCache.ensure_compressed)
                slots = gather(chunk, 4, pages, page // 4).flat_token_ids
    return rig.contents.read(rig.coordinator.mem_pool_device.kv_buffer[0], slots[: length // 4])


@pytest.mark.parametrize("is_stock", [False, True])
def test_v4s_sparse_prefill_reads_the_prompts_own_entries(new_rig, is_stock):
    with new_rig(kind="v4", buffer=128, pool_size=1024, stock=is_stock) as rig:
        # This takes logical pages alone, so the next prompt's differ from its device pages.
        rig.receive(rig.new_request(700))
        rig.prefill(req := rig.new_request(1000), 512)
        rig.prefill(req, 488)
        own = rig.contents.expected(int(req.rid), 0, torch.arange(250, device=rig.device))
        assert torch.equal(entries_gathered_by_v4s_prefill(rig, req, lambda ours: ours), own)
        assert not torch.equal(entries_gathered_by_v4s_prefill(rig, req, stock), own)


def test_the_budget_counts_the_index_keys_of_host_tokens(sglang_loaded):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_executor.pool_configurator import DefaultPoolConfigurator

    model, layers = ModelConfig(str(MODELS / "glm5")), 2
    method = DefaultPoolConfigurator._compute_cell_size

    def bytes_per_token(method, ratio, enabled=True):
        config = json.dumps({"host_to_device_ratio": ratio})
        with server_settings(enable_hisparse=enabled, hisparse_config=config) as arguments:
            runner = mock.MagicMock(
                server_args=arguments,
                model_config=model,
                kv_cache_dtype=torch.bfloat16,
                use_mla_backend=True,
                is_draft_worker=False,
                modelslim_cache_layout=None,
                layer_info=SimpleNamespace(start_layer=0, end_layer=layers),
            )
            with mock.patch.dict(stock(method).__globals__, ONE_RANK):
                return method(object.__new__(DefaultPoolConfigurator), runner, layers)

    row, key = 1152, 132
    assert bytes_per_token(method, 10) == layers * (row + 10 * key)
    assert bytes_per_token(method, 10, enabled=False) == layers * (row + key)
    counted = 1 if is_patched(method) else 10
    assert bytes_per_token(stock(method), 10) == layers * (row + counted * key)


ONE_RANK = {
    "get_attention_tp_size": lambda: 1,
    "get_parallel": lambda: mock.Mock(attn_tp_size=1, attn_dcp_size=1, dcp_size=1),
}


def test_stock_crashes_on_a_staged_batch_exactly_where_it_lacks_host_rows(new_rig):
    from sglang.srt.managers.scheduler import Scheduler

    build = Scheduler._build_hisparse_decode_batch
    with new_rig() as rig:
        reqs = [with_first_token(rig.admit(length)) for length in (5, 70)]
        ours, theirs = (b(scheduler_around(rig), reqs) for b in (build, stock(build)))
        ours.filter_batch(keep_indices=[1])
        assert ours.req_pool_indices_cpu.tolist() == ours.req_pool_indices.tolist()
        if theirs.req_pool_indices_cpu is None:
            with pytest.raises(TypeError):
                theirs.filter_batch(keep_indices=[1])


def abort(method, scheduler, rid):
    from sglang.srt.managers.io_struct import AbortReq
    from sglang.srt.managers.scheduler import Scheduler

    scheduler.configure_mock(chunked_req=None, dllm_config=None, cur_batch=None, last_batch=None)
    scheduler.running_batch.reqs = []
    scheduler.ps.pp_size = 1
    if hasattr(Scheduler, "collect_inflight_reqs"):
        scheduler.collect_inflight_reqs = lambda: Scheduler.collect_inflight_reqs(scheduler)
    method(scheduler, AbortReq(rid=rid))


def test_an_abort_reaches_a_request_in_staging(new_rig):
    from sglang.srt.managers.scheduler import Scheduler

    method = Scheduler.abort_request
    if not is_patched(method):
        pytest.skip("this release looks in the staging queue itself")
    with new_rig() as rig:
        reqs = [rig.new_request(70) for _ in range(2)]
        for req in reqs:
            rig.prefill(req, 70)
            rig.coordinator.admit_request_into_staging(req)

        abort(stock(method), scheduler_around(rig), reqs[0].rid)
        assert [req.to_finish for req in reqs] == [None, None]
        abort(method, scheduler_around(rig), reqs[0].rid)
        assert [req.to_finish is not None for req in reqs] == [True, False]


def test_aborting_a_waiting_request_on_a_decode_server_frees_its_buffer_once(new_rig):
    from sglang.srt.disaggregation.utils import DisaggregationMode
    from sglang.srt.managers.scheduler import Scheduler

    method = Scheduler.abort_request
    if not is_patched(method):
        pytest.skip("this release frees every request in one place")

    def leaked_after(method):
        with new_rig() as rig:
            req = rig.admit(200, direct=True)
            scheduler = scheduler_around(
                rig, disaggregation_mode=DisaggregationMode.DECODE, waiting_queue=[req]
            )
            coordinator = rig.coordinator
            coordinator.request_finished = mock.Mock(wraps=coordinator.request_finished)
            # Logical and host pages go back through the prefix cache, which is not built here.
            with mock.patch.dict(stock(method).__globals__, release_kv_cache=mock.Mock()):
                abort(method, scheduler, req.rid)
            return coordinator.request_finished.call_count, rig.leaked().device

    assert leaked_after(method) == (1, 0)
    assert leaked_after(stock(method)) == ((1, 0) if uses(method, "hisparse") else (0, 128))


def test_a_pause_retracts_a_request_that_has_just_been_prefilled(new_rig):
    from mini_server import MiniServer
    from sglang.srt.managers.io_struct import PauseGenerationReqInput
    from sglang.srt.managers.scheduler import Scheduler

    method = Scheduler.pause_generation
    if not is_patched(method):
        pytest.skip("this release hands the coordinator to the retraction itself")

    def pause_after_a_prefill(server, method):
        req = server.submit(100, 20)
        server.iterate()
        server.process_results()
        server.metrics_reporter = mock.MagicMock()
        method(server, PauseGenerationReqInput(mode="retract"))
        assert server.waiting_queue == [req]
        return req

    with new_rig() as rig, MiniServer(rig) as server:
        req = pause_after_a_prefill(server, stock(method))
        assert [staged.req for staged in rig.coordinator.ack_staging_queue] == [req]
    with new_rig() as rig, MiniServer(rig) as server:
        req = pause_after_a_prefill(server, method)
        assert not any(rig.leaked())
        assert server.drain(50)
        assert (len(req.output_ids), server.wrong_rows, *rig.leaked()) == (20, 0, 0, 0, 0)


@pytest.mark.parametrize("kind", ["dsa", "v4"])
def test_a_decode_server_survives_a_retraction(new_rig, kind):
    from sglang.srt.managers import schedule_batch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache import common

    if not any(patch.find() for patch in retraction.PATCHES):
        pytest.skip("this release sends the request back to the prefill server")

    def retract():
        with new_rig(kind=kind) as rig:
            reqs = [with_first_token(rig.admit(n, direct=True)) for n in (300, 400)]
            batch = Scheduler._build_hisparse_decode_batch(scheduler_around(rig), reqs)
            batch.hisparse_coordinator = rig.coordinator
            batch.check_decode_mem = lambda selected_indices: True
            no_prefix_cache = {
                "release_kv_cache": mock.Mock(),
                "evict_from_tree_cache": mock.Mock(),
            }
            with (
                server_settings(**decode_role()) as arguments,
                mock.patch.multiple(schedule_batch, **no_prefix_cache),
                mock.patch.object(schedule_batch.Req, "reset_for_retract"),
            ):
                wants_arguments = stock(type(batch).retract_decode).__code__.co_argcount > 1
                retracted, _, failed = batch.retract_decode(*[arguments] * wants_arguments)
            assert batch.reqs == reqs[:1]
            return len(retracted), [req.to_finish.status_code for req in failed]

    if kind == "v4" and hasattr(common, "dsv4_needs_rebootstrap"):
        assert retract() == (1, [])
        return
    assert retract() == (0, [503])
    save_kv = stock(schedule_batch.Req.offload_kv_cache)
    with (
        mock.patch.object(schedule_batch.Req, "offload_kv_cache", save_kv),
        pytest.raises(NotImplementedError),
    ):
        retract()


def decode_role():
    from sglang.srt.server_args import ServerArgs

    role = {
        "disaggregation_mode": "decode",
        "disaggregation_decode_retraction_backup": "cpu_tensor",
    }
    return {name: value for name, value in role.items() if hasattr(ServerArgs, name)}
