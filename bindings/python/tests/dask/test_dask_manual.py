"""The program in docs/dask.md."""

from support import manual_programs, output_of, python


def test_the_manuals_program_gives_the_sum(tmp_path):
    (program,) = manual_programs("docs/dask.md")
    (tmp_path / "program.py").write_text(program)
    with python(tmp_path / "program.py") as process:
        assert float(output_of(process)) == 2 * 4000 * 4000
