"""The topology and the probe on a real GPU. With one GPU, two NCCL ranks share it."""

import json
import subprocess

import pytest

from raygpu.topology import classify, probe_nvml, read_captures
from tests.doctor.commands import doctor, of_check
from tests.harness import wait_until

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", ["-q", "-q -x", "topo -m"])
def test_nvml_agrees_with_nvidia_smi(options):
    live = probe_nvml()
    (printed,) = read_captures([(options, subprocess.check_output(["nvidia-smi", *options.split()]))])
    assert (printed.gpu_count, printed.cut_off) == (live.gpu_count, ())
    assert classify(printed).interconnect in (classify(live).interconnect, "unknown")
    if "-q" in options:
        assert (printed.driver_version, printed.cuda_version) == (live.driver_version, live.cuda_version)
        for name in ("name", "uuid", "mig_enabled", "compute_mode", "ecc_uncorrected", "pcie_max_width"):
            assert [getattr(gpu, name) for gpu in printed.gpus] == [getattr(gpu, name) for gpu in live.gpus], name


@pytest.mark.ray
def test_the_probe_passes_with_real_nccl_ranks(sandbox):
    wait_until(lambda: not probe_nvml().gpus[0].processes, what="the workers of earlier tests to let go of the GPU")
    result = doctor(sandbox, "--probe", "--json")
    report = json.loads(result.stdout)
    probe = report["probe"]
    assert of_check(report, "probe.collectives")[0]["status"] == "ok", result
    assert probe["backend"] == "nccl" and probe["trials"][0]["steps"][-1]["size"] == 1 << 30
    assert {rank["uuid"] for rank in probe["trials"][0]["ranks"]} <= {gpu["uuid"] for gpu in report["nodes"][0]["gpus"]}
    assert (of_check(report, "probe.masking")[0]["status"] == "unknown") == (probe["gpus"] == 1)
    assert not sandbox.processes()
