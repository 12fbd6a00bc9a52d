"""The table of the stand-in driver's functions."""

EXPORTS = {}
NEEDS = {}


def exported(*parameter_types, needs="context"):
    """`needs` is what must have come first: "nothing", "init", a current "context", or that with "no capture" open."""

    def register(method):
        EXPORTS[method.__name__], NEEDS[method.__name__] = parameter_types, needs
        return method

    return register
