"""Helpers for tests of how work grows with a file."""

import sys


def steps(function):
    """Count the lines of Python that a call runs. Unlike time, that is the same in every run."""
    count, previous = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def write_relations(folder, count):
    """Write one large relation and many small ones, each with its prompt."""
    facts, prompts = folder / f"facts{count}.csv", folder / f"prompts{count}.csv"
    lines = [f"r{n * small},s{n},o{n % 7}\n" for small in (0, 1) for n in range(count)]
    facts.write_text("relation,subject,object\n" + "".join(lines))
    prompts.write_text("relation,prompt\n" + "".join(f"r{n},[X] {n} [Y].\n" for n in range(count)))
    return facts, prompts
