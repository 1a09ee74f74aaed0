"""The C for each PTX instruction. Those that only compute are in arithmetic.py."""

from collections.abc import Callable

from tests.emulator import arithmetic, ptx
from tests.emulator.operands import Operation, c_name, c_type


def to_c(op: Operation) -> str:
    try:
        if op.opcode not in TRANSLATORS:
            raise NotImplementedError("this instruction")
        code = TRANSLATORS[op.opcode](op)
    except NotImplementedError as error:
        mnemonic = ".".join((op.opcode, *op.modifiers))
        message = f"The emulator lacks {error}: {mnemonic}, on line {op.line} of the PTX."
        raise NotImplementedError(message) from None
    if op.types and (mode := op.which("rz", "rm", "rp")):
        pins = "".join(f"PIN({op.bits(x)});" for x in op.operands if op.is_register(x))
        code = f"fesetround(ROUND_{mode.upper()}); {pins} {code} {pins} fesetround(ROUND_RN);"
    return f"if ({op.bits(op.guard)}) {{ {code} }}" if op.guard else code


def _space(op: Operation) -> str:
    """Which of the native accessors serves this access."""
    return op.which("global", "shared") or "generic"


def load(op: Operation) -> str:
    targets, size = ptx.elements(op.operands[0]), op.width // 8
    name, _, offset = op.operands[1].strip("[] ").partition("+")
    if name in op.kernel.parameter_offsets:
        place = f"constants + {op.kernel.parameter_offsets[name]} + {offset or 0}"
    else:
        place = f"ptx_load_{_space(op)}({op.address(1)}, {size * len(targets)}, {op.line})"
    type_ = f"{'s' if op.is_signed else 'u'}{op.width}"
    if len(targets) == 1:
        return op.assign(f"*({type_} *)({place})", type_, targets[0])
    moves = "".join(op.assign(f"loaded[{i}]", type_, target) for i, target in enumerate(targets))
    return f"{{ const {type_} *loaded = (const void *)({place}); {moves} }}"


def store(op: Operation) -> str:
    values, size, address = ptx.elements(op.operands[1]), op.width // 8, op.address(0)
    code = [
        f"ptx_store_{_space(op)}({address} + {i * size}, {size}, {op.bits(x)}, {op.line});"
        for i, x in enumerate(values)
    ]
    if len(values) > 1:
        code.insert(0, f"ptx_require_aligned({address}, {size * len(values)}, {op.line});")
    return " ".join(code)


_ATOMIC_UPDATES = {
    "add": "old + {0}",
    "and": "old & {0}",
    "or": "old | {0}",
    "xor": "old ^ {0}",
    "min": "old < {0} ? old : {0}",
    "max": "old > {0} ? old : {0}",
    "inc": "old >= {0} ? 0 : old + 1",
    "dec": "old == 0 || old > {0} ? {0} : old - 1",
    "exch": "{0}",
    "cas": "old == {0} ? {1} : old",
}


def atomic(op: Operation) -> str:
    """`atom`, and `red`, which is the same without a result."""
    at, type_, size = int(op.opcode == "atom"), c_type(op.type), op.width // 8
    update = _ATOMIC_UPDATES[op.which(*_ATOMIC_UPDATES)]
    update = update.format(*map(op.value, op.operands[at + 1 :]))
    return (
        f"{{ {type_} *place = ptx_atomic({op.address(at)}, {size}, {op.line}), old = *place; "
        f"*place = {update}; {op.assign('old') if at else ''} }}"
    )


def copy_async(op: Operation) -> str:
    if op.has("commit_group"):
        return "ptx_commit_copies();"
    if op.has("wait_group"):
        return f"ptx_wait_for_copies({op.bits(0)});"
    if op.has("wait_all"):
        return "ptx_commit_copies(); ptx_wait_for_copies(0);"
    if not op.which("ca", "cg") or len(op.operands) > 4 or op.operands[-1].startswith("%p"):
        raise NotImplementedError("this form of copy")
    sizes = f"{op.bits(2)}, {op.bits(-1)}"
    return f"ptx_copy_async({op.address(0)}, {op.address(1)}, {sizes}, {op.line});"


def move(op: Operation) -> str:
    """`mov`, which also packs and unpacks vectors, and `cvta`."""
    targets, sources = map(ptx.elements, op.operands)
    type_ = "pred" if op.type == "pred" else f"u{op.width}"
    part = op.width // max(len(targets), len(sources))
    if len(targets) > 1:
        whole = op.bits(sources[0])
        moves = (op.assign(f"{whole} >> {i * part}", f"u{part}", x) for i, x in enumerate(targets))
        return " ".join(moves)
    if len(sources) > 1:
        parts = (f"(u64){op.value(x, f'u{part}')} << {i * part}" for i, x in enumerate(sources))
        return op.assign(" | ".join(parts), type_)
    name, _, offset = sources[0].partition("+")
    return op.assign(op.bits(name) + (f" + {offset}" if offset else ""), type_, targets[0])


def call(op: Operation) -> str:
    name = next(operand for operand in op.operands if operand[0] != "(")
    if name == "__assertfail":
        return f"ptx_trap({op.line});"
    if name not in op.kernel.module.functions:
        raise NotImplementedError(f"the function {name}")
    function, theirs = op.kernel.module.functions[name], op.kernel.signature(name)
    at = op.operands.index(name)
    results, arguments = (
        ptx.elements("".join(x)) for x in (op.operands[:at], op.operands[at + 1 :])
    )
    before = (
        f"ptx_copy_local({theirs[parameter.name]}, {op.bits(argument)}, {parameter.size});"
        for argument, parameter in zip(arguments, function.parameters, strict=True)
    )
    after = (
        f"ptx_copy_local({op.bits(ours)}, {theirs[result.name]}, {result.size});"
        for ours, result in zip(results, function.results, strict=True)
    )
    return " ".join([*before, f"{c_name(name)}();", *after])


def barrier(op: Operation) -> str:
    if op.has("warp"):
        return f"ptx_warp_barrier({op.bits(0)}, {op.line});"
    if not op.has("sync") or len(op.operands) > 1:
        raise NotImplementedError("this form of barrier")
    return f"ptx_block_barrier({op.line});"


def shuffle(op: Operation) -> str:
    mode = op.which("up", "down", "bfly", "idx").upper()
    result = f"ptx_shuffle(SHUFFLE_{mode}, {', '.join(op.sources())}, {op.line})"
    target, _, in_range = (part.strip() for part in op.operands[0].partition("|"))
    if not in_range:
        return op.assign(result)
    moves = op.assign("result", to=target) + op.assign("result >> 32", "pred", in_range)
    return f"{{ u64 result = {result}; {moves} }}"


def vote(op: Operation) -> str:
    def ballot(predicate: str) -> str:
        return f"ptx_ballot({predicate}, {op.bits(2)}, {op.line})"

    ayes, noes = ballot(op.bits(1)), ballot(f"!{op.bits(1)}")
    outcomes = {"ballot": ayes, "any": f"!!{ayes}", "all": f"!{noes}", "uni": f"!{ayes} | !{noes}"}
    return op.assign(outcomes[op.which(*outcomes)])


def matrix_product(op: Operation) -> str:
    if not (op.has("m8n8k4") and op.type == "f64"):
        raise NotImplementedError("this shape of product")
    results, (a,), (b,), sums = map(ptx.elements, op.operands)
    return (
        f"{{ f64 sums[] = {{{', '.join(map(op.value, sums))}}}; "
        f"ptx_mma_m8n8k4({op.value(a)}, {op.value(b)}, sums, {op.line}); "
        f"{op.assign('sums[0]', to=results[0])} {op.assign('sums[1]', to=results[1])} }}"
    )


TRANSLATORS: dict[str, Callable[[Operation], str]] = arithmetic.TRANSLATORS | {
    "ld": load,
    "ldu": load,
    "st": store,
    "atom": atomic,
    "red": atomic,
    "cp": copy_async,
    "mov": move,
    "cvta": move,
    "call": call,
    "bra": lambda op: f"goto {c_name(op.operands[0])};",
    "ret": lambda op: "return;",
    "exit": lambda op: "return;",
    "trap": lambda op: f"ptx_trap({op.line});",
    "bar": barrier,
    "barrier": barrier,
    "shfl": shuffle,
    "vote": vote,
    "mma": matrix_product,
    "activemask": lambda op: op.assign("ptx_special(ACTIVEMASK, 0)"),
    # One thread runs at a time, and all see its writes at once.
    "membar": lambda op: "",
    "fence": lambda op: "",
    "prefetch": lambda op: "",
}
