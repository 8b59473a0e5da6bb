"""docs/settings.md against the code."""

import ast
import re

import pytest
from pydantic import Field

from docs import write_settings
from logprobe.cli import main
from serve_app import settings
from tests.docs.source import nodes, value_of

PAGE = write_settings.PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize(("cores", "key"), [(1, ""), (96, "secret")])
def test_the_page_is_current_on_any_machine(monkeypatch, cores, key):
    monkeypatch.setattr(settings, "available_cores", lambda: cores)
    monkeypatch.setenv(settings.KEY_VARIABLE, key)
    assert write_settings.render() == PAGE, "Run `python -m docs.write_settings`."


def test_every_flag_has_a_whole_row(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    rows = re.findall(r"^\| `(--[\w-]+)`[^|]+\| [^|]+ \| [^|]+ \|$", PAGE, re.MULTILINE)
    assert "--max-n" in flags
    assert rows == flags


def test_a_computed_default_must_be_put_in_words(monkeypatch):
    field = Field(default_factory=settings.available_cores, description="samples")
    monkeypatch.setitem(settings.Settings.model_fields, "max_n", field)
    with pytest.raises(ValueError, match="max_n"):
        write_settings.render()


def test_the_variables_are_those_that_the_source_reads():
    readers = ("os.environ.get", "os.environ.setdefault", "os.getenv")
    calls = [own for own in nodes(ast.Call) if isinstance(own.func, ast.Attribute) and own.args]
    calls = [own for own in calls if own.func.attr in ("get", "setdefault", "getenv")]
    names = [own.args[0] for own in calls if ast.unparse(own.func) in readers]
    loads = [own for own in nodes(ast.Subscript) if isinstance(own.ctx, ast.Load)]
    names += [own.slice for own in loads if getattr(own.value, "attr", None) == "environ"]
    of_quiet_ray = ("name",)  # the page points to its tables
    assert set(map(value_of, names)) == {*write_settings.VARIABLES, of_quiet_ray}
