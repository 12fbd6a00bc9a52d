"""Turning groups into fusion instructions."""

from collections.abc import Callable, Mapping

from hlocc.diagnostics import CompileError
from hlocc.ir import build
from hlocc.ir.attrs import Alias, Fusion
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import rebuild
from hlocc.passes.fusion.groups import Groups
from hlocc.passes.fusion.judge import Judge, Verdict
from hlocc.tiling.cost import instructions_of
from hlocc.tiling.region import Region


def outline(groups: Groups, judge: Judge, *, required: bool) -> Computation:
    """Unless kernels are required, a group that none can compute stays as loose instructions."""
    computation = groups.computation
    if not any(group.members for group in groups.alive):
        return computation
    new: dict[Instruction, Instruction] = {}

    def value(node: Instruction) -> Instruction:
        """Reshapes that are used outside kernels belong to no group."""
        reshapes = []
        while node not in new:
            reshapes.append(node)
            node = node.operands[0]
        for reshape in reversed(reshapes):
            new[reshape] = reshape.with_inputs((new[node],))
            node = reshape
        return new[node]

    for group in sorted(groups.alive, key=lambda group: (group.level, group.position)):
        if not group.members:
            new.update({node: node.with_inputs(tuple(map(value, node.operands))) for node in group.owned})
        elif (region := groups.region(group)).outputs:
            if not isinstance(verdict := judge.verdict(region), str):
                results = build.elements(_fusion(region, value, verdict))
                new.update({node: build.inherit(result, node) for node, result in zip(region.outputs, results)})
            elif required:
                hero = _hero(region)
                raise CompileError(hero.span, f"'{hero.name}' cannot be compiled: {verdict}")
            else:
                copies = _copied(region, {node: value(node) for node in region.inputs})
                new.update({node: copies[node] for node in region.outputs})
    parameters, effects = [new[node] for node in computation.parameters], [new[node] for node in computation.effects]
    return Computation.of(computation.name, parameters, value(computation.root), effects)


def _copied(region: Region, inputs: Mapping[Instruction, Instruction]) -> dict[Instruction, Instruction]:
    """The region's nodes on other inputs, and those inputs."""
    new = dict(inputs)
    for node in region.nodes:
        new[node] = node.with_inputs(tuple([new[operand] for operand in node.operands]))
    return new


def _hero(region: Region) -> Instruction:
    """The instruction that does the most. A fusion takes its name and its place in the source."""
    return max(reversed(region.nodes), key=lambda node: node.op.kind.value * bool(instructions_of(node)))


def _fusion(region: Region, value: Callable[[Instruction], Instruction], verdict: Verdict) -> Instruction:
    hero = _hero(region)
    # In an order that the rest of the graph has no say in, so that more fusions come to the same kernel.
    inputs = list(dict.fromkeys(region.cone(region.outputs).inputs + region.inputs))
    parameters = [build.parameter(i, node.shape, f"{node.name}.in") for i, node in enumerate(inputs)]
    inner = _copied(region, dict(zip(inputs, parameters)))
    root = build.one_or_tuple([inner[node] for node in region.outputs])
    name = f"{hero.name}.fusion"
    body = Computation(f"{hero.name}.fused", tuple(parameters), root, tuple(dict.fromkeys([*inner.values(), root])))
    in_place = [(output, inputs.index(region.inputs[source])) for output, source in verdict.in_place]
    aliases = tuple(Alias((output,) * root.shape.is_tuple, operand) for output, operand in in_place)
    record = Fusion("kLoop" if verdict.only_writes else "kInput", aliases)
    metadata = tuple(pair for pair in hero.extras if pair[0] == "metadata")
    operands = tuple(map(value, inputs))
    return Instruction(
        Op.FUSION, operands, record, shape=root.shape, calls=(body,), name=name, span=hero.span, extras=metadata
    )


def reshapes_to_bitcasts(computation: Computation) -> Computation:
    """With every array row-major, a reshape moves nothing."""
    return rebuild(computation, lambda node: node.replace(op=Op.BITCAST) if node.op is Op.RESHAPE else None)
