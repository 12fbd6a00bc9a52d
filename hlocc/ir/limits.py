"""The limits on input. Each is far above what real dumps need; docs/guide/input.md lists them."""

MAX_TEXT_BYTES = 1 << 30
MAX_RANK = 32
MAX_ELEMENTS = 1 << 58  # Of one array, so that its bytes can be counted in 63 bits.
MAX_NESTING = 32  # Of tuples, of brackets in an attribute, and of instructions written inside one another.
MAX_CALL_DEPTH = 100
MAX_DEVICES = 1 << 20  # In one instruction's replica groups.
