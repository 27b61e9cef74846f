"""Puts nsys in front of a worker's command, on a node that need not have raygpu.

Ray starts every worker as `bash -c "... exec PYTHON default_worker.py ..."`. A shell function named `exec`, handed
over in a variable, therefore sees the very command that Ray chose, be it a venv, conda or `uv run`. Replacing
`py_executable` would have to guess that command, and Ray's own plugins can overwrite it.
"""

from __future__ import annotations

import glob
import json
import os
import re
import shlex
import sys

from raygpu.runtime import processes, ray_internals
from raygpu.runtime.artifacts.records import NsysLaunch
from raygpu.runtime.profiling.nsys import scratch as nsys_scratch
from raygpu.runtime.profiling.nsys.args import NsysPlan
from raygpu.runtime.profiling.nsys.tool import MIN_FREE_MIB, NOT_FOUND, USUAL_PLACES

LAUNCHER_VARIABLE = "BASH_FUNC_exec%%"

# If nsys cannot run, the command starts without it and is told why: Ray would retry a failed start for ever.
# nsys takes each % in its TMPDIR for a random digit and then loses its settings, so it gets a folder above the %.
# Ray expands $NAME and ${NAME} in variables beforehand, hence the lower case and the ${NAME:-} form.
_LAUNCHER = """
local rg_nsys=${RAYGPU_NSYS:-} rg_tmp=${TMPDIR:-/tmp} rg_dir= rg_said= rg_free=
export RAYGPU_NSYS_PLAN=@PLAN@
rg_refuse() { [ -z "$rg_dir" ] || rm -rf "$rg_dir"; export RAYGPU_NSYS_ERROR=$1; shift; builtin exec "$@"; }
if ! command -v "$1" >/dev/null; then
  rg_said="the worker's command was not found: $1"
  while [ $# -gt 0 ] && [[ $1 != *@SCRIPT@ ]]; do shift; done
  rg_refuse "$rg_said" @PYTHON@ "$@"
fi
if [ -z "$rg_nsys" ]; then
  rg_nsys=$(command -v nsys || for rg_place in @PLACES@; do ls -dr $rg_place 2>/dev/null; done | head -n 1)
fi
rg_nsys=$(command -v "$rg_nsys") || rg_refuse @NOT_FOUND@ "$@"
if [[ $rg_tmp == *%* ]]; then rg_tmp=${rg_tmp%%%*}; rg_tmp=${rg_tmp%/*}; [ -w "$rg_tmp" ] || rg_tmp=/tmp; fi
rg_dir=$(mktemp -d "$rg_tmp/@PREFIX@XXXXXXXX") || rg_refuse "the temp folder $rg_tmp is not writable" "$@"
exec @PIPE@> >(set -m; unset LD_PRELOAD BASH_ENV
  (exec bash -c @CLEANER@ raygpu-cleaner "$rg_dir" $$ @PIPE@) <&0 >/dev/null 2>&1 &)
rg_free=$(df -Pm "$rg_dir" | { read -r _; read -r _ _ _ rg_free _; echo "$rg_free"; })
[ "${rg_free:-@FREE@}" -ge @FREE@ ] ||
  rg_refuse "the temp folder $rg_tmp is nearly full: $rg_free MiB are free and nsys needs @FREE@" "$@"
mkdir "$rg_dir/trial" "$rg_dir/starting" "$rg_dir/out"
rg_with() {
  rg_command=("$rg_nsys" @VERB@ "--session-new=${rg_dir##*/}" @ARGUMENTS@)
  [ @VERB@ = launch ] || rg_command+=(--output="$1/"@OUTPUT@)
}
rg_with "$rg_dir/trial"
rg_said=$(TMPDIR=$rg_dir/trial builtin exec "${rg_command[@]}" true 2>&1 </dev/null) ||
  rg_refuse "${rg_command[*]} failed: $rg_said" "$@"
rm -rf "$rg_dir/trial"
rg_with "$rg_dir/out"
export RAYGPU_NSYS_PROGRAM=$rg_nsys RAYGPU_NSYS_SCRATCH=$rg_dir RAYGPU_NSYS_TMPDIR=${TMPDIR:-}
TMPDIR=$rg_dir builtin exec "${rg_command[@]}" "$@"
"""


def for_ray_worker(plan: NsysPlan) -> str:
    """The value of LAUNCHER_VARIABLE."""
    only_for_the_worker = f'[[ $* == *{ray_internals.WORKER_SCRIPT}* ]] || {{ builtin exec "$@"; return; }}'
    return f"() {{ {only_for_the_worker}\nunset -f exec{_launcher(plan)}}}"


def restart_under_nsys(plan: NsysPlan) -> None:
    """Replace this process, which has only just started, by the same command under nsys."""
    script = f'launch() {{{_launcher(plan)}}}; launch "$@"'
    os.execvp("bash", ["bash", "-c", script, "raygpu", sys.executable, *sys.orig_argv[1:]])


def _launcher(plan: NsysPlan) -> str:
    values = {
        "VERB": plan.verb,
        "FREE": str(MIN_FREE_MIB),
        "PREFIX": nsys_scratch.PREFIX,
        "PIPE": str(nsys_scratch.PIPE),
        "SCRIPT": ray_internals.WORKER_SCRIPT,
        "PLACES": " ".join(map(_quoted, USUAL_PLACES)),
        "CLEANER": _quoted(nsys_scratch.CLEANER),
        "NOT_FOUND": _quoted(NOT_FOUND),
        "PYTHON": _quoted(sys.executable),
        "PLAN": _quoted(json.dumps(plan._asdict())),
        "ARGUMENTS": " ".join(map(_quoted, plan.launch)),
        "OUTPUT": _quoted(os.path.basename(plan.output or "") or "report"),
    }
    return re.sub("@([A-Z_]+)@", lambda placeholder: values[placeholder[1]], _LAUNCHER)


def _quoted(text: str) -> str:
    return shlex.quote(text).replace("$", "$''")  # the empty quotes keep Ray from expanding it


def adopt() -> NsysLaunch | str | None:
    """This process's session, or why it has none though it should. Its children find no trace of either."""
    told = {
        name: os.environ.pop(f"RAYGPU_NSYS_{name}", "") for name in ("PLAN", "ERROR", "PROGRAM", "SCRATCH", "TMPDIR")
    }
    if not told["SCRATCH"]:
        return told["ERROR"] or None
    # The job's own temp files must not go into a folder that is removed after collection.
    os.environ["TMPDIR"] = told["TMPDIR"]
    if not told["TMPDIR"]:
        del os.environ["TMPDIR"]
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]
    plan = json.loads(told["PLAN"])
    front = processes.identity(int(os.environ.get("QUADD_AGENT_PID") or 0))  # despite the name
    agent = _agent_in(told["SCRATCH"]) or front
    nsys_scratch.claim(told["SCRATCH"])
    return NsysLaunch(
        told["PROGRAM"], told["SCRATCH"], plan["verb"], tuple(plan["start"]), plan["output"], front, agent
    )


def _agent_in(scratch: str) -> str | None:
    for name in glob.glob("*/*/NSys-agent-instance-*", root_dir=scratch):
        if pid := re.search(r"instance-(\d+)", name):
            return processes.identity(int(pid[1]))
    return None
