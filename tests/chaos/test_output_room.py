"""An output disk that fills up between a report's arrival and its line in the manifest."""

import json
import sys

DELIVERY = """
    import contextlib, json, os, pathlib
    from raygpu.runtime.artifacts.records import CheckedReport, Entry, WorkerRecord
    from raygpu.runtime.cluster.client import THIS_NODE
    from raygpu.runtime.cluster.delivery import Delivery
    from raygpu.runtime.node.finishing import Outcome, files_in
    from raygpu.runtime.waits import complete

    def rename_then_fill(path, target, rename=pathlib.Path.rename):
        rename(path, target)
        with open(out.with_name("filler"), "ab", 0) as filler, contextlib.suppress(OSError):
            while True:
                filler.write(bytes(1 << 20))

    pathlib.Path.rename = rename_then_fill
    source, out, outcomes = pathlib.Path("report").absolute(), pathlib.Path(os.environ["TMPDIR"], "out"), []
    source.write_bytes(b"whole")
    for rank in (0, 1):
        worker = WorkerRecord(f"worker{rank}", "Trainer", "node", pid=rank, rank=rank, tools=("nsys",))
        report = CheckedReport(Entry("k", "nsys", ".nsys-rep"), "complete", None, str(source), files_in(source))
        outcomes.append(Outcome(worker, [report]))
    complete(Delivery(out, keep_originals=True).deliver({THIS_NODE: outcomes}))
    files = sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())
    print(json.dumps([files, json.loads((out / "manifest.json").read_text())["reports"]]))
"""


def test_what_has_arrived_is_listed_and_the_rest_has_its_reason(sandbox, small_disk):
    result = sandbox.run([*small_disk, sys.executable, sandbox.script(DELIVERY)])
    assert result.code == 0, result
    files, (arrived, stranded) = json.loads(result.stdout)
    assert files == ["manifest.json", "nsys/rank-0.nsys-rep"]
    assert (arrived["status"], arrived["path"]) == ("complete", "nsys/rank-0.nsys-rep")
    assert stranded["status"] == "missing" and "No space left" in stranded["reason"]
