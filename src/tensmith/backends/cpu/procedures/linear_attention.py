"""Linear attention. The columns of a head's state are independent, so a task keeps a few in cache for all tokens."""

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import CHAINS, Emitter
from tensmith.backends.cpu.language import Pointer, Register, Variable
from tensmith.backends.cpu.procedures.table import generates
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.schedule.work import Procedure


@generates("LinearAttention")
def linear_attention(work: Procedure, target: Target) -> list[Code]:
    """Tensors are (batch, tokens, heads, ...), and states (batch, heads, depth, width). A gate is what is kept."""
    (queries, keys, values, past, gates, rates), (result, present) = (*work.inputs, None, None)[:6], work.results
    assert queries and keys and values and past
    k, lanes = Emitter(target), target.isa.lanes * CHAINS
    f, strips, state = k.f, sizes.ceildiv(past.shape[3], lanes), k.scratch(past.shape[2] * lanes)
    (_, heads, depth, width), tokens = map(k.size, past.shape), k.size(keys.shape[1])
    sharing = k.size(queries.shape[2] // past.shape[1])
    stack, first = k.task // k.size(strips), k.task % k.size(strips) * lanes
    mask = f.first_lanes((width - first).at_most(lanes), lanes)

    def row(d: Register) -> Pointer:
        return state + d * lanes

    def recalled(vector: Pointer) -> Register:
        total = Variable(f.constant(0, FLOAT32, lanes))
        with f.loop(0, depth) as d:
            total.set(row(d).load(lanes).fma(vector[d], total.get()))
        return total.get()

    with f.loop(0, depth) as d:
        row(d).store((k.pointer(past) + ((stack * depth + d) * width + first)).load(lanes, mask))
    with f.loop(0, tokens) as t:
        at = (stack // heads * tokens + t) * heads + stack % heads
        key, news = k.pointer(keys) + at * depth, (k.pointer(values) + (at * width + first)).load(lanes, mask)
        total = Variable(f.constant(0, FLOAT32, lanes))
        if gates or rates:
            with f.loop(0, depth) as d:
                kept = row(d).load(lanes)
                if gates:
                    kept = kept * k.pointer(gates)[at if gates.shape[3] == 1 else at * depth + d]
                    row(d).store(kept)
                total.set(kept.fma(key[d], total.get()))
        news = (news - total.get()) * k.pointer(rates)[at] if rates else news
        with f.loop(0, depth) as d:
            row(d).store(news.fma(key[d], row(d).load(lanes)))
        with f.loop(at * sharing, (at + 1) * sharing) as head:
            (k.pointer(result) + (head * width + first)).store(recalled(k.pointer(queries) + head * depth), mask)
    with f.loop(0, depth) as d:
        (k.pointer(present) + ((stack * depth + d) * width + first)).store(row(d).load(lanes), mask)
    return [k.finish(past.shape[0] * past.shape[1] * strips)]
