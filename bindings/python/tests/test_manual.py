"""The programs in the manual."""

import re

import pytest
from support import REPOSITORY, output_of, python


def programs(page):
    text = (REPOSITORY / page).read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    return [pytest.param(block, id=f"{page}-{index}") for index, block in enumerate(blocks)]


@pytest.mark.parametrize(
    "program", programs("docs/python.md") + programs("bindings/python/README.md")
)
def test_a_program_prints_what_its_comments_say(program):
    expected = re.findall(r"print\(.*  # (.*)", program)
    with python(program) as process:
        assert output_of(process).splitlines() == expected
