"""The programs in the manual. That of docs/dask.md is run with the other tests of Dask."""

import re

import pytest
from support import manual_programs, output_of, python


def programs(page):
    blocks = manual_programs(page)
    return [pytest.param(block, id=f"{page}-{index}") for index, block in enumerate(blocks)]


@pytest.mark.parametrize(
    "program", programs("docs/python.md") + programs("bindings/python/README.md")
)
def test_a_program_prints_what_its_comments_say(program, tmp_path):
    expected = re.findall(r"print\(.*  # (.*)", program)
    # From a file, since multiprocessing may import it again.
    (tmp_path / "program.py").write_text(program)
    with python(tmp_path / "program.py") as process:
        assert output_of(process).splitlines() == expected
