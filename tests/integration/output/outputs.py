"""Script the output of the mock model for consecutive attempts."""


def generate_in_sequence(*outputs):
    """Return a `Scenario.output` function that returns `outputs` in order, and then repeats the last output."""
    remaining = iter(outputs)
    return lambda _request: next(remaining, outputs[-1])
