"""`fr-otel report` as a user runs it. The page itself is tested in tests/views."""

from tests.harness.dumps import hang, write
from tests.views.scenes import fr_otel


def test_it_writes_one_file_named_after_the_dumps(tmp_path):
    result = fr_otel("report", write(tmp_path / "job7", hang()), cwd=tmp_path)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (0, "wrote job7-report.html")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job7", "job7-report.html"]
    page = (tmp_path / "job7-report.html").read_text()
    assert "rank 2 never entered all_reduce #6" in page
    assert fr_otel("report", tmp_path / "job7", "-o", "-").stdout == page


def test_a_runs_name_cannot_choose_where_the_file_goes(tmp_path):
    dumps = write(tmp_path / "here" / "dumps", hang())
    assert fr_otel("report", dumps, "--run", "../escaped", cwd=dumps.parent).returncode == 0
    assert [path.parent for path in tmp_path.rglob("*.html")] == [dumps.parent]


def test_what_cannot_be_read_or_written_is_an_error_and_leaves_no_file(tmp_path):
    unread = fr_otel("report", tmp_path / "nothing", cwd=tmp_path)
    assert unread.returncode == 2 and "does not exist" in unread.stderr
    unwritten = fr_otel("report", write(tmp_path / "dumps", hang()), "-o", tmp_path / "no" / "r.html")
    assert unwritten.returncode == 2 and "No such file or directory" in unwritten.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["dumps"]
