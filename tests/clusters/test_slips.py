"""Mistyped settings, the settings file and completion."""

import json
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from raygpu.cli import main
from raygpu.runtime.config import file, slips
from raygpu.runtime.config.options import read_settings
from raygpu.runtime.config.profile_config import ProfileConfig
from raygpu.runtime.errors import SettingError
from raygpu.runtime.profiling.windows import window_from
from tests.harness import RAYGPU, ROOT

PROJECT = """
[project]
name = "theirs"

[tool.raygpu]
profile = "torch"
steps = ["3:5", 9]
ranks = "0-2"
with_stack = true
hang-after = 30
nsys-args = ["--a=b c"]
torch-args = { with_flops = true }
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_slip_is_named_and_the_job_still_runs(sandbox):
    variables = {"RAYGPU_PROFLE": "torch", "raygpu_out": "x", "RAYGPU_HEAD_SVC_SERVICE_HOST": "10.0.0.1"}
    result = sandbox.run([*RAYGPU, "run", "--steps", "3:5", "--", "echo", "ran"], variables)
    assert (result.code, result.stdout) == (0, "ran\n")
    assert [line.rpartition(". ")[2] for line in result.stderr.splitlines()] == [
        "Did you mean 'RAYGPU_PROFILE'?",
        "Did you mean 'RAYGPU_OUT'?",
        "Add --profile torch, or another.",
    ]


def test_none_of_raygpus_own_variables_is_a_slip():
    source = "".join(path.read_text() for path in (ROOT / "raygpu").rglob("*.py"))
    names = set(re.findall(r"RAYGPU_[A-Z_]*[A-Z]\b", source)) - {"RAYGPU_RUN"}
    assert len(names) > 15 and not list(slips.found_in(dict.fromkeys(names, "1"), ProfileConfig()))


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("run --profle torch -- true", "'--profile'"),
        ("run --hang_after=5 -- true", "'--hang-after'"),
        ("report --agianst old", "'--against'"),
        ("profile --second 3", "'--seconds'"),
        ("doctro", "'doctor'"),
    ],
)
def test_a_mistyped_flag_or_command(typed, hint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(typed.split())
    assert f"Did you mean {hint}?" in capsys.readouterr().err


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_projects_table_is_found_from_a_subfolder(tmp_path, monkeypatch, encoding, newline):
    Path("pyproject.toml").write_text(PROJECT, encoding, newline=newline)
    (tmp_path / "scripts").mkdir()
    monkeypatch.chdir("scripts")
    settings = read_settings({}, file=file.find({}))
    assert settings.hang_after == 30 and settings.profile == ProfileConfig(
        "torch", "3:5,9", ranks=[0, 1, 2], with_stack=True, nsys_args=["--a=b c"], torch_args={"with_flops": True}
    )
    assert not file.find({file.VARIABLE: "none"})


def test_a_flag_beats_a_variable_which_beats_the_file(sandbox):
    sandbox.write("pyproject.toml", PROJECT)
    sandbox.write("other.toml", 'hang-after = 7\non-hang = "stop"\nshutdown-timeout = 8')
    run = [*RAYGPU, "run", "--config", "other.toml", "--hang-after", "5"]
    plan = sandbox.run([*run, "--dry-run"], {"RAYGPU_ON_HANG": "report"}).stdout
    for row in ("--hang-after 5 --hang-after", "--on-hang report RAYGPU_ON_HANG", "8 shutdown-timeout in other.toml"):
        assert row in " ".join(plan.split())
    script = "import raygpu.runtime.activation as a; s = a.settings_here(); print(s.shutdown_timeout, s.profile.tools)"
    assert sandbox.run([*run, "--", RAYGPU[0], "-c", script]).stdout == "8.0 ()\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"profle = 'torch'", "'profle' is not an option of `raygpu run`. Did you mean 'profile'?"),
        (b"steps = '5:3'", "steps in own.toml: '5:3' holds no step"),
        (b"profile = torch", "is not TOML in UTF-8: Invalid value (at line 1"),
        ("steps = 3".encode("utf-16"), "is not TOML in UTF-8"),
        (b"#" * (2 << 20), "longer than"),
        (b"tool = 'torch'", "Did you mean 'profile'?"),
        (b"[tool]\nraygpu = 1", "must be a table"),
        (None, "cannot be read: No such file"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_by_its_cause(content, message):
    if content:
        Path("own.toml").write_bytes(content)
    with pytest.raises(SettingError, match=re.escape(message)):
        read_settings({}, file=file.find({file.VARIABLE: "own.toml"}))


@pytest.mark.parametrize(
    ("variable", "value", "hint"), [("ON_HANG", "echo x", "goes in --notify"), ("RANKS", "0:2", "a range such as 4-7")]
)
def test_a_natural_guess_is_pointed_to_the_right_form(variable, value, hint):
    with pytest.raises(SettingError, match=hint):
        read_settings({f"RAYGPU_{variable}": value})


def test_a_broken_project_file_that_does_not_name_raygpu_stops_nothing():
    Path("pyproject.toml").write_text("[project")
    assert not file.find({})


@given(st.dictionaries(st.sampled_from(["steps", "out", "share", "log-to"]), st.text() | st.booleans() | st.integers()))
def test_any_table_gives_settings_or_a_refusal_that_names_the_file(tmp_path_factory, table):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_text("".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items()))
    try:
        read_settings({}, file=file.find({file.VARIABLE: str(path)}))
    except SettingError as error:
        assert "any.toml" in str(error)


@pytest.mark.parametrize("typed", ["s3://b/run/", " S3://b/run\n", Path("s3://b/run")])
def test_a_url_as_people_type_it(typed):
    assert ProfileConfig(out=typed).out == "s3://b/run"


@pytest.mark.parametrize("url", ["s3://key:hush@b/run", "s3://key:hu/sh@b/run", "s3://b/run?secret=hush"])
def test_a_url_with_a_secret_is_refused_unquoted(url):
    with pytest.raises(SettingError, match="login or a query") as refusal:
        ProfileConfig(out=url)
    assert "hu" not in str(refusal.value)


@given(st.sets(st.integers(1, 9), min_size=1), st.integers(9, 20), st.integers(1, 200))
def test_repeated_windows_hold_the_same_steps_in_every_lap(steps, every, step):
    start, end = window_from(ProfileConfig(steps=steps, every=every).steps, step, every)
    wanted = {first + lap * every for first in steps for lap in range(40)}
    assert max(start, step) == min(one for one in wanted if one >= step) and set(range(start, end)) <= wanted


def test_bash_completes_commands_and_flags(sandbox):
    def completed(*words):
        ask = f"COMP_WORDS=(raygpu {' '.join(words)}); COMP_CWORD={len(words)}; _shtab_raygpu; echo ${{COMPREPLY[*]}}"
        return sandbox.run(["bash", "-c", f'eval "$({shlex.join(RAYGPU)} completion bash)"; {ask}']).stdout.split()

    assert completed("doc") == ["doctor"]
    assert completed("run", "--ha") == ["--hang-after"]
    assert completed("run", "--profile", "t") == ["torch"]
