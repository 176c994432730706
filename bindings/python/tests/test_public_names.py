"""The package's public names and parameters, which tests/api/python.txt lists."""

import importlib
import inspect
import os
from pathlib import Path

LISTING = Path(__file__).parents[3] / "tests/api/python.txt"
MODULES = ["", ".pubsub", ".rma", ".rpc", ".aio", ".aio.pubsub", ".aio.rma", ".aio.rpc"]


def describe(name, value):
    """A line for the name and one for each parameter, so that a new parameter changes none."""
    yield name
    if inspect.isroutine(value):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            place = position if is_positional else parameter.kind.description
            if parameter.name != "self":
                yield f"{name}({place}: {parameter.name})"


def members(cls):
    for base in cls.__mro__:
        if base.__module__.startswith("ringway"):
            names = {*vars(base), *inspect.get_annotations(base)}
            yield from (name for name in names if not name.startswith("_"))


def public_api():
    for suffix in MODULES:
        module = importlib.import_module(f"ringway{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            yield from describe(path, value)
            if inspect.isclass(value):
                for member in members(value):
                    yield from describe(f"{path}.{member}", getattr(value, member, None))


def test_the_public_names_are_those_of_the_listing():
    lines = sorted(set(public_api()))
    if os.environ.get("RINGWAY_BLESS"):
        LISTING.write_text("".join(f"{line}\n" for line in lines))
    changed = set(lines) ^ set(LISTING.read_text().splitlines())
    assert not changed, "if the change is meant, run this test with RINGWAY_BLESS=1"
