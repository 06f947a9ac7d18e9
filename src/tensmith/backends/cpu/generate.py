"""Picks the generator for each unit of work."""

from dataclasses import replace

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.attention import attention_kernels
from tensmith.backends.cpu.bands import Chain, chain_kernels
from tensmith.backends.cpu.loops import loop_kernel
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.plan import Planned
from tensmith.backends.cpu.planes import mix_planes_kernels
from tensmith.backends.cpu.procedures.table import GENERATORS
from tensmith.backends.cpu.product import product_of
from tensmith.backends.cpu.recurrent import recurrence_kernels
from tensmith.backends.cpu.roi_align import roi_align_kernels
from tensmith.schedule.work import Loops, Procedure, Tuned

_TUNED = {
    "FusedAttention": attention_kernels,
    "Recurrence": recurrence_kernels,
    "RoiAlign": roi_align_kernels,
    "MixPlanes": mix_planes_kernels,
}


def generate(work: Loops | Tuned, target: Target) -> list[Code]:
    if isinstance(work, Loops):
        return [loop_kernel(work, target)]
    if isinstance(work, Procedure):
        return GENERATORS[work.node.attrs["op"]](work, target)
    if isinstance(work, Chain):
        return chain_kernels(work, target)
    if not isinstance(work, Planned):
        return _TUNED[work.node.op](work, target)
    before, codes = Preparation(target), []
    product = product_of(work, work.plan.layer, before)
    for variant in work.plan.variants:
        loops, weights = variant.method.prepared(work.plan.layer, target.isa, variant.weights)
        made = [replace(loop_kernel(each, target), detail="copy") for each in loops]
        made.append(replace(variant.method.generate(product, weights, target), detail=variant.method.name))
        codes += [replace(code, tasks=code.tasks * variant.condition) for code in made]
    return before.then(codes)
