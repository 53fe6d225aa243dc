"""What each instruction does, after AMD's "Instinct MI300 Instruction Set Architecture", ch. 12.

To add one, add its row here, and an expression that compiles to it in known_answers.py. A result is
cut to its destination's width, so a row need not mask it.
"""

import operator as op

import numpy as np

from amd.interpreter import Fault
from amd.interpreter.accesses import (
    cache_control,
    global_atomic,
    global_load,
    global_store,
    lds_atomic,
    lds_permute,
    lds_read,
    lds_write,
    scalar_load,
)
from amd.interpreter.alu import (
    accumulating,
    branch,
    pause,
    read_lane,
    saturating,
    save_exec,
    scalar,
    scalar_compare,
    truth_table,
    vector,
    vector_compare,
    vector_with_carry,
    wait,
    write_lane,
)
from amd.interpreter.decoding import VCC, Registers
from amd.interpreter.operands import DWORD, signed
from amd.interpreter.wave import LANES, Pause


def nonzero(result, bits, *sources):
    return result % (1 << bits) != 0


def carry(result, bits, *sources):
    return result >> bits != 0


def overflow(result, bits, *sources):
    return result != signed(result, bits)


def _ones(count):
    return (1 << count) - 1


def _field(value, control, bits):
    return value >> control % bits & _ones(control >> 16 & 127)


def _signed_field(value, control, bits):
    return signed(_field(value, control, bits), max(control >> 16 & 127, 1))


def _carried(result):
    return result, result > DWORD


def _multiply_add(a, b, c):
    return (result := a * b + c), result < c


def _signed_multiply_add(a, b, c):
    """The carry is bit 64 of the exact sum."""
    product = a * b
    return product + c, (product >> 1) + (c >> 1) + (product & c & 1) < 0


def _bit_length(values):
    return np.frexp(values.astype(np.float64))[1].astype(np.int64)


def _reversed(value):
    return sum((value >> bit & 1) << 31 - bit for bit in range(32))


def _bytes_picked(high, low, selectors):
    """Selectors 0-7 pick a byte, 8-11 spread the sign of an odd byte, 12 is 0, and more is 255."""
    pool, result = high << 32 | low, 0
    for shift in range(0, 32, 8):
        n = selectors >> shift & 255
        choices = [pool >> 8 * (n & 7) & 255, (pool >> 16 * (n & 3) + 15 & 1) * 255, n & 0]
        result |= np.select([n < 8, n < 12, n == 12], choices, n & 0 | 255) << shift
    return result


def _fused(a, b, c):
    return (a.astype(np.float64) * b + c).astype(np.float32)


_LOGIC = {
    "and": op.and_,
    "or": op.or_,
    "xor": op.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
_ORDERS = {"eq": op.eq, "lt": op.lt, "le": op.le, "gt": op.gt, "ge": op.ge}
_DWORDS = {"dword": 4, **{f"dwordx{count}": 4 * count for count in (2, 3, 4, 8, 16)}}
_ATOMICS = {"add": op.add, "sub": op.sub, "and": op.and_, "or": op.or_, "xor": op.xor}
_GLOBAL_ATOMICS = {**_ATOMICS, "swap": lambda old, new: new, "umax": max}
_EARLIER_LANES = _ones(LANES)
_U2, _U3 = "u32 u32", "u32 u32 u32"

TABLE = {
    # Control
    "s_nop": pause(None),
    "s_barrier": pause(Pause.BARRIER),
    "s_endpgm": pause(Pause.END),
    "s_waitcnt": wait,
    "s_branch": branch(lambda wave: True),
    "s_cbranch_scc0": branch(lambda wave: not wave.scc),
    "s_cbranch_scc1": branch(lambda wave: wave.scc),
    "s_cbranch_vccz": branch(lambda wave: not wave.s[VCC] | wave.s[VCC + 1]),
    "s_cbranch_vccnz": branch(lambda wave: wave.s[VCC] | wave.s[VCC + 1]),
    "s_cbranch_execz": branch(lambda wave: not wave.exec),
    "s_cbranch_execnz": branch(lambda wave: wave.exec),
    **{f"s_{name}_saveexec_b64": save_exec(function) for name, function in _LOGIC.items()},
    # Scalar arithmetic
    "s_mov_b32": scalar("u32", op.pos),
    "s_mov_b64": scalar("u64", op.pos),
    "s_movk_i32": scalar("i16", op.pos),
    "s_sext_i32_i8": scalar("i8", op.pos),
    "s_sext_i32_i16": scalar("i16", op.pos),
    "s_cselect_b32": scalar("u32 u32 scc", lambda a, b, scc: a if scc else b),
    "s_cselect_b64": scalar("u64 u64 scc", lambda a, b, scc: a if scc else b),
    "s_add_u32": scalar(_U2, op.add, carry),
    "s_sub_u32": scalar(_U2, op.sub, carry),
    "s_addc_u32": scalar("u32 u32 scc", lambda a, b, scc: a + b + scc, carry),
    "s_subb_u32": scalar("u32 u32 scc", lambda a, b, scc: a - b - scc, carry),
    "s_add_i32": scalar("i32 i32", op.add, overflow),
    "s_sub_i32": scalar("i32 i32", op.sub, overflow),
    "s_addk_i32": scalar("dst i16", op.add, overflow),
    **{
        f"s_lshl{n}_add_u32": scalar(_U2, lambda a, b, n=n: (a << n) + b, carry)
        for n in range(1, 5)
    },
    "s_mul_i32": scalar("i32 i32", op.mul),
    "s_mulk_i32": scalar("dst i16", op.mul),
    "s_mul_hi_u32": scalar(_U2, lambda a, b: a * b >> 32),
    "s_mul_hi_i32": scalar("i32 i32", lambda a, b: a * b >> 32),
    "s_abs_i32": scalar("i32", abs, nonzero),
    "s_min_u32": scalar(_U2, min, lambda result, bits, a, b: a < b),
    "s_min_i32": scalar("i32 i32", min, lambda result, bits, a, b: a < b),
    "s_max_u32": scalar(_U2, max, lambda result, bits, a, b: a >= b),
    "s_max_i32": scalar("i32 i32", max, lambda result, bits, a, b: a >= b),
    # Scalar bits
    **{f"s_{name}_b32": scalar(_U2, function, nonzero) for name, function in _LOGIC.items()},
    **{f"s_{name}_b64": scalar("u64 u64", function, nonzero) for name, function in _LOGIC.items()},
    "s_not_b32": scalar("u32", op.invert, nonzero),
    "s_not_b64": scalar("u64", op.invert, nonzero),
    "s_lshl_b32": scalar("u32 u5", op.lshift, nonzero),
    "s_lshl_b64": scalar("u64 u6", op.lshift, nonzero),
    "s_lshr_b32": scalar("u32 u5", op.rshift, nonzero),
    "s_lshr_b64": scalar("u64 u6", op.rshift, nonzero),
    "s_ashr_i32": scalar("i32 u5", op.rshift, nonzero),
    "s_ashr_i64": scalar("i64 u6", op.rshift, nonzero),
    "s_bfm_b32": scalar("u5 u5", lambda width, first: _ones(width) << first),
    "s_bfe_u32": scalar(_U2, lambda a, control: _field(a, control, 32), nonzero),
    "s_bfe_i32": scalar("i32 u32", lambda a, control: _signed_field(a, control, 32), nonzero),
    "s_bfe_i64": scalar("i64 u32", lambda a, control: _signed_field(a, control, 64), nonzero),
    "s_brev_b32": scalar("u32", _reversed),
    "s_bcnt1_i32_b32": scalar("u32", int.bit_count, nonzero),
    "s_bcnt1_i32_b64": scalar("u64", int.bit_count, nonzero),
    "s_ff1_i32_b32": scalar("u32", lambda a: (a & -a).bit_length() - 1),
    "s_ff1_i32_b64": scalar("u64", lambda a: (a & -a).bit_length() - 1),
    "s_flbit_i32_b32": scalar("u32", lambda a: 32 - a.bit_length() if a else -1),
    "s_flbit_i32_b64": scalar("u64", lambda a: 64 - a.bit_length() if a else -1),
    "s_bitset0_b32": scalar("dst u5", lambda a, bit: a & ~(1 << bit)),
    "s_bitset1_b32": scalar("dst u5", lambda a, bit: a | 1 << bit),
    "s_pack_ll_b32_b16": scalar("u16 u16", lambda low, high: high << 16 | low),
    # Comparisons
    "s_bitcmp0_b32": scalar_compare("u32 u5", lambda a, bit: not a >> bit & 1),
    "s_bitcmp1_b32": scalar_compare("u32 u5", lambda a, bit: a >> bit & 1),
    **{
        f"s_cmp_{name}_{kind}": scalar_compare(f"{kind} {kind}", function)
        for name, function in {**_ORDERS, "lg": op.ne}.items()
        for kind in ("u32", "i32", "u64")
    },
    **{
        f"s_cmpk_{name}_{sign}32": scalar_compare(f"{sign}32 {sign}16", function)
        for name, function in {**_ORDERS, "lg": op.ne}.items()
        for sign in "ui"
    },
    **{
        f"v_cmp_{name}_{kind}": vector_compare(f"{kind} {kind}", function)
        for name, function in {**_ORDERS, "ne": op.ne}.items()
        for kind in ("u16", "i16", "u32", "i32", "u64", "i64")
    },
    # Vector arithmetic
    "v_mov_b32": vector("u32", op.pos),
    "v_mov_b64": vector("u64", op.pos),
    "v_cndmask_b32": vector("u32 u32 mask", lambda a, b, mask: np.where(mask, b, a)),
    "v_add_u32": saturating(op.add),
    "v_sub_u32": saturating(op.sub),
    "v_subrev_u32": saturating(lambda a, b: b - a),
    "v_add3_u32": vector(_U3, lambda a, b, c: a + b + c),
    "v_xad_u32": vector(_U3, lambda a, b, c: (a ^ b) + c),
    "v_add_lshl_u32": vector("u32 u32 u5", lambda a, b, n: a + b << n),
    "v_lshl_add_u32": vector("u32 u5 u32", lambda a, n, b: (a << n) + b),
    "v_lshl_add_u64": vector("u64 u3 u64", lambda a, n, b: (a << n) + b),
    "v_add_co_u32": vector_with_carry(_U2, lambda a, b: _carried(a + b)),
    "v_sub_co_u32": vector_with_carry(_U2, lambda a, b: _carried(a - b)),
    "v_subrev_co_u32": vector_with_carry(_U2, lambda a, b: _carried(b - a)),
    "v_addc_co_u32": vector_with_carry("u32 u32 mask", lambda a, b, c: _carried(a + b + c)),
    "v_subb_co_u32": vector_with_carry("u32 u32 mask", lambda a, b, c: _carried(a - b - c)),
    "v_subbrev_co_u32": vector_with_carry("u32 u32 mask", lambda a, b, c: _carried(b - a - c)),
    "v_mul_lo_u32": vector(_U2, op.mul),
    "v_mul_hi_u32": vector(_U2, lambda a, b: a * b >> 32),
    "v_mul_hi_i32": vector("i32 i32", lambda a, b: a * b >> 32),
    "v_mul_u32_u24": vector("u24 u24", op.mul),
    "v_mul_i32_i24": vector("i24 i24", op.mul),
    "v_mul_hi_u32_u24": vector("u24 u24", lambda a, b: a * b >> 32),
    "v_mul_hi_i32_i24": vector("i24 i24", lambda a, b: a * b >> 32),
    "v_mad_u32_u24": vector("u24 u24 u32", lambda a, b, c: a * b + c),
    "v_mad_i32_i24": vector("i24 i24 i32", lambda a, b, c: a * b + c),
    "v_mad_u64_u32": vector_with_carry("u32 u32 u64", _multiply_add),
    "v_mad_i64_i32": vector_with_carry("i32 i32 i64", _signed_multiply_add),
    "v_min_u32": vector(_U2, np.minimum),
    "v_max_u32": vector(_U2, np.maximum),
    "v_min_i32": vector("i32 i32", np.minimum),
    "v_max_i32": vector("i32 i32", np.maximum),
    "v_min3_u32": vector(_U3, lambda *sources: np.minimum.reduce(sources)),
    "v_max3_u32": vector(_U3, lambda *sources: np.maximum.reduce(sources)),
    "v_min3_i32": vector("i32 i32 i32", lambda *sources: np.minimum.reduce(sources)),
    "v_max3_i32": vector("i32 i32 i32", lambda *sources: np.maximum.reduce(sources)),
    "v_med3_i32": vector("i32 i32 i32", lambda *sources: np.sort(sources, axis=0)[1]),
    "v_add_u16": vector(_U2, lambda a, b: a + b & 0xFFFF),
    "v_sub_u16": vector(_U2, lambda a, b: a - b & 0xFFFF),
    "v_mul_lo_u16": vector(_U2, lambda a, b: a * b & 0xFFFF),
    "v_mad_legacy_u16": vector(_U3, lambda a, b, c: a * b + c & 0xFFFF),
    # Vector bits
    **{f"v_{name}_b32": vector(_U2, _LOGIC[name]) for name in ("and", "or", "xor", "xnor")},
    "v_not_b32": vector("u32", op.invert),
    "v_or3_b32": vector(_U3, lambda a, b, c: a | b | c),
    "v_and_or_b32": vector(_U3, lambda a, b, c: a & b | c),
    "v_lshl_or_b32": vector("u32 u5 u32", lambda a, n, b: a << n | b),
    "v_bfi_b32": vector(_U3, lambda mask, a, b: mask & a | ~mask & b),
    "v_bitop3_b32": truth_table("u32"),
    "v_bitop3_b16": truth_table("u16"),
    "v_lshlrev_b16": vector("u4 u16", lambda n, a: a << n & 0xFFFF),
    "v_lshrrev_b16": vector("u4 u16", lambda n, a: a >> n),
    "v_lshlrev_b32": vector("u5 u32", lambda n, a: a << n),
    "v_lshrrev_b32": vector("u5 u32", lambda n, a: a >> n),
    "v_ashrrev_i32": vector("i32 i32", lambda n, a: a >> (n & 31)),
    "v_lshlrev_b64": vector("u6 u64", lambda n, a: a << n),
    "v_lshrrev_b64": vector("u6 u64", lambda n, a: a >> n),
    "v_ashrrev_i64": vector("i32 i64", lambda n, a: a >> (n & 63)),
    "v_alignbit_b32": vector("u32 u32 u5", lambda high, low, n: (high << 32 | low) >> n),
    "v_perm_b32": vector(_U3, _bytes_picked),
    "v_bfm_b32": vector("u5 u5", lambda width, first: _ones(width) << first),
    "v_bfe_u32": vector("u32 u5 u5", lambda a, first, width: a >> first & _ones(width)),
    "v_bfe_i32": vector(
        "i32 i32 i32", lambda a, first, n: signed(a >> (first & 31), n & 31) * (n & 31 != 0)
    ),
    "v_bfrev_b32": vector("u32", _reversed),
    "v_bcnt_u32_b32": vector(_U2, lambda a, b: np.bitwise_count(a) + b),
    "v_ffbh_u32": vector("u32", lambda a: np.where(a, 32 - _bit_length(a), -1)),
    "v_ffbl_b32": vector("u32", lambda a: _bit_length(a & -a) - 1),
    # Floats, which the compiler divides integers with. The card's reciprocal may be 1 ulp off.
    "v_cvt_f32_u32": vector("u32", lambda a: a.astype(np.float32)),
    "v_cvt_u32_f32": vector("f32", lambda a: np.nan_to_num(a.astype(float)).clip(0, DWORD)),
    "v_trunc_f32": vector("f32", np.trunc),
    "v_rcp_f32": vector("f32", np.reciprocal),
    "v_rcp_iflag_f32": vector("f32", np.reciprocal),
    "v_mul_f32": vector("f32 f32", op.mul),
    "v_fmamk_f32": vector("f32 f32 f32", _fused),
    "v_fmac_f32": accumulating("f32 f32 f32", _fused),
    # Between lanes. DPP is a modifier of the rows above.
    "v_readlane_b32": read_lane,
    "v_readfirstlane_b32": read_lane,
    "v_writelane_b32": write_lane,
    "v_mbcnt_lo_u32_b32": vector(_U2, lambda a, b: np.bitwise_count(a & _EARLIER_LANES) + b),
    "v_mbcnt_hi_u32_b32": vector(_U2, lambda a, b: np.bitwise_count(a << 32 & _EARLIER_LANES) + b),
    "ds_bpermute_b32": lds_permute,
    # Device memory
    **{f"s_load_{name}": scalar_load(size) for name, size in _DWORDS.items()},
    **{
        f"{space}_{name}": row
        for space in ("global", "flat")
        for name, row in {
            "load_ubyte": global_load(1),
            "load_sbyte": global_load(1, is_signed=True),
            "load_ushort": global_load(2),
            "load_sshort": global_load(2, is_signed=True),
            **{f"load_{name}": global_load(size) for name, size in _DWORDS.items()},
            "store_byte": global_store(1),
            "store_short": global_store(2),
            "store_short_d16_hi": global_store(2, shift=16),
            **{f"store_{name}": global_store(size) for name, size in _DWORDS.items()},
            **{f"atomic_{name}": global_atomic(4, how) for name, how in _GLOBAL_ATOMICS.items()},
            **{f"atomic_{name}_x2": global_atomic(8, change) for name, change in _ATOMICS.items()},
        }.items()
    },
    "buffer_wbl2": cache_control(releases=True),
    "buffer_inv": cache_control(releases=False),
    # LDS
    "ds_read_u8": lds_read(1),
    "ds_read_i8": lds_read(1, is_signed=True),
    "ds_read_u16": lds_read(2),
    "ds_read_i16": lds_read(2, is_signed=True),
    **{f"ds_read_b{8 * size}": lds_read(size) for size in (4, 8, 12, 16)},
    **{f"ds_read2_b{8 * size}": lds_read(size, stride=size) for size in (4, 8)},
    **{f"ds_read2st64_b{8 * size}": lds_read(size, stride=64 * size) for size in (4, 8)},
    **{f"ds_write_b{8 * size}": lds_write(size) for size in (1, 2, 4, 8, 12, 16)},
    "ds_write_b16_d16_hi": lds_write(2, shift=16),
    **{f"ds_write2_b{8 * size}": lds_write(size, stride=size) for size in (4, 8)},
    **{f"ds_write2st64_b{8 * size}": lds_write(size, stride=64 * size) for size in (4, 8)},
    **{
        f"ds_{name}{returning}_{'u32' if name in ('add', 'sub') else 'b32'}": lds_atomic(change)
        for name, change in _ATOMICS.items()
        for returning in ("", "_rtn")
    },
}


def prepare(instruction):
    """The step that runs `instruction` on a wave, and the registers that must have landed first."""
    if instruction.name not in TABLE:
        raise Fault(
            f"the interpreter lacks {instruction.name}: add it to its table of instructions"
        )
    modifiers = dict(instruction.modifiers)
    step = TABLE[instruction.name](instruction, modifiers)
    if modifiers:
        raise Fault(f"the interpreter lacks {', '.join(modifiers)} on {instruction.name}")
    needs = 0
    for operand in getattr(step, "sources", instruction.operands):
        needs |= operand.bits if isinstance(operand, Registers) else 0
    return step, needs
