"""The API reference has every public name, and the docstrings that it is made from have every option and field."""

import dataclasses
import inspect
import re

import pytest
from folders import ROOT

import shardkeep as sk


def test_the_page_has_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    released = (ROOT / "tests/public_api.txt").read_text()
    adapters = re.findall(r"^(shardkeep\.integrations\.\S+): class", released, re.MULTILINE)
    assert adapters and {*adapters, *(f"shardkeep.{name}" for name in sk.__all__)} - listed == set()


def options_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


@pytest.mark.parametrize("name", sk.__all__)
def test_every_option_and_field_is_described(name):
    thing = getattr(sk, name)
    if inspect.isfunction(thing):
        wanted = {thing: options_of(thing)}
    else:
        methods = [each for key, each in vars(thing).items() if inspect.isfunction(each) and key[0] != "_"]
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        options = options_of(thing.__init__) if "__init__" in vars(thing) else []
        wanted = {thing: fields or options} | {each: options_of(each) for each in methods}
    lacking = [
        f"{owner.__qualname__}.{word}"
        for owner, words in wanted.items()
        for word in words
        if not re.search(rf"^ +{word}: |`{word}\b", owner.__doc__ or "", re.MULTILINE)
    ]
    assert thing.__doc__ and lacking == []
