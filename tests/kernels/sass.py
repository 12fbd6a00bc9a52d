"""Finds instructions in SASS that touch a register of a wgmma in flight. ptxas before 13.3 can emit such moves."""

import re

INSTRUCTION = re.compile(r"^\s*(?:(\.L_\w+):|/\*\w+\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);)", re.MULTILINE)
WIDTHS = {"64": 2, "128": 4, "WIDE": 2, "4": 4}  # Of the first register of a load, a store or a wide product.


def registers(opcode, operands):
    numbers = [int(number) for number in re.findall(r"(?<![U\w])R(\d+)", operands)]
    width = max([WIDTHS.get(part, 1) for part in opcode.split(".")] + [2 * (opcode == "CS2R")])
    if opcode.startswith("LDGSTS"):  # It has only addresses, of which the second takes two registers.
        return {*numbers, *(number + 1 for number in numbers[1:])}
    wide = numbers[-1:] if opcode.startswith("ST") else numbers[:1]
    return {*numbers, *(number + i for number in wide for i in range(width))}


def used_by_wgmma(opcode, operands):
    """Its accumulators, and its left operand if that is in registers."""
    total, left = [part.strip() for part in operands.split(",")[:2]]
    columns = int(re.search(r"\.64x(\d+)x", opcode)[1])
    held = range(int(left[1:]), int(left[1:]) + 4) if re.fullmatch(r"R\d+", left) else ()
    return frozenset([*range(int(total[1:]), int(total[1:]) + columns // 2), *held])


def hazards(sass):
    """Follows every path. A state is the groups in flight, the last of which is still open."""
    code = INSTRUCTION.findall(sass)
    labels = {label: position for position, (label, *_) in enumerate(code) if label}
    pending, seen, found = [(0, (frozenset(),))], set(), set()
    while pending:
        position, groups = state = pending.pop()
        if position >= len(code) or state in seen:
            continue
        seen.add(state)
        _, guard, opcode, operands = code[position]
        if "GMMA" in opcode:
            groups = (
                *groups[:-1],
                groups[-1] | (used_by_wgmma(opcode, operands) if operands[1].isdigit() else frozenset()),
            )
            groups = (*groups, frozenset())[-8:] if "gsb0" in operands else groups
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[max(len(groups) - 1 - int(operands.split(",")[1], 16), 0) :]
        elif any(registers(opcode, operands) & group for group in groups):
            found.add(f"{opcode} {operands}")
        if opcode.startswith("BRA"):
            pending.append((labels[re.search(r"\.L_\w+", operands)[0]], groups))
        if guard or not (opcode == "EXIT" or (opcode == "BRA" and "," not in operands)):
            pending.append((position + 1, groups))
    return found
