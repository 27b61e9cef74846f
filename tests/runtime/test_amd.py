"""The device policy where Ray takes its AMD path."""

import pytest

from raygpu.runtime.placement.mask import Mask
from tests.harness import OLDEST_RAY, ROOT, Sandbox
from tests.runtime.jobs import WHERE
from tests.standins.cuda import add_cuda

CUDA, HIP, ROCR = (f"{vendor}_VISIBLE_DEVICES" for vendor in ("CUDA", "HIP", "ROCR"))
JOB = """
    from ray._private.accelerators import AMDGPUAcceleratorManager

    variable = AMDGPUAcceleratorManager.get_visible_accelerator_ids_env_var()

    class Worker:
        def report(self):
            return where() | {"mask": os.environ.get(variable)}

    def pair(name):
        kind = ray.remote(num_gpus=1, num_cpus=0)(type(name, (Worker,), {}))
        return [kind.remote() for _ in range(2)]

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    actors = pair("Kept") + pair("Wide")
    noset = {"env_vars": {f"RAY_EXPERIMENTAL_NOSET_{variable}": "1"}}

    @ray.remote(num_gpus=0.5, num_cpus=0, runtime_env=noset)
    class SelfPlacing:
        def report(self):
            return os.environ.get("LOCAL_RANK")

    emit([reports(actors), reports([SelfPlacing.remote()])])
    time.sleep(1)  # for any warning to reach the driver
"""


@pytest.mark.ray
@pytest.mark.parametrize("ray_version", [None, OLDEST_RAY], ids=["HIP", "ROCr on the oldest Ray"])
def test_workers_keep_or_lose_rays_mask_and_compute_on_their_own_gpus(ray_version):
    with Sandbox(ray_version, TEST_AMD="1", TEST_GPUS="5") as box:
        add_cuda(box)
        box.add_to_path(ROOT / "tests/standins/cuda/amd")
        result = box.raygpu_run(["--devices", "Wide=unmasked"], WHERE, JOB)
    workers, [self_placing] = result.value
    assert self_placing is None  # its own NOSET: left alone
    assert [[str(worker["gpu"])] for worker in workers] == [worker["assigned"] for worker in workers]
    assert [worker["mask"] for worker in workers] == [*(one["assigned"][0] for one in workers[:2]), *["0,1,2,3,4"] * 2]
    assert {worker["visible"] for worker in workers} == {None} and "not on the GPU" not in result.stderr


@pytest.mark.parametrize(
    ("variable", "env", "seen"),
    [
        (HIP, {HIP: "2", CUDA: "3"}, ("2",)),
        (HIP, {CUDA: "3"}, ("3",)),  # where verl moves it
        (HIP, {HIP: "1", ROCR: "4,5"}, ("1",)),  # Ray's ids are HIP's
        (ROCR, {HIP: "1", ROCR: "4,5"}, ("5",)),
        (ROCR, {}, None),
    ],
)
def test_the_list_in_view(monkeypatch, variable, env, seen):
    monkeypatch.setattr("os.environ", env)
    assert Mask(variable, f"RAY_EXPERIMENTAL_NOSET_{variable}").read() == seen


def test_cudas_list_follows_hips(monkeypatch):
    monkeypatch.setattr("os.environ", env := {HIP: "1", CUDA: "1"})
    Mask(HIP, f"RAY_EXPERIMENTAL_NOSET_{HIP}").write(["0", "1"])
    assert env == {HIP: "0,1", CUDA: "0,1"}
