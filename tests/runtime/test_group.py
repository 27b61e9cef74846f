import pytest

from tests.harness import NOSET, Sandbox, nsys_path
from tests.runtime.jobs import WHERE
from tests.runtime.reports import lines_of
from tests.standins.cuda import add_cuda

pytestmark = pytest.mark.ray

TRAINER = """
    from raygpu import EnvPolicy, ProfileConfig, RankError, RaygpuError, WorkerGroup
    import raygpu

    NAMES = "RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR MASTER_PORT".split()

    class Trainer:
        def __init__(self, greeting="hello"):
            self.at_start = {**where(), **{name: os.environ[name] for name in NAMES}, "greeting": greeting}

        def report(self):
            return self.at_start

        def child(self):
            return reports([Probe.remote()])[0]

        def collective(self, dying):
            if os.environ["RANK"] == str(dying):
                os._exit(1)
            time.sleep(600)

    ray.init()
"""


@pytest.fixture(scope="module")
def cluster():
    with Sandbox() as box:
        add_cuda(box)
        box.start_cluster(
            {"num_cpus": 1, "num_gpus": 3, "env": {"CUDA_VISIBLE_DEVICES": "6,4,5"}},
            {"num_cpus": 1, "num_gpus": 2, "env": {"CUDA_VISIBLE_DEVICES": "1,0"}},
        )
        yield box


def test_ranks_are_ordered_bound_and_given_torchruns_variables(cluster):
    job = """
        with WorkerGroup(Trainer, size=5, policy=EnvPolicy("unmasked"), args=["hi"]) as group:
            emit([group.call("report"), group.call("report", ranks=[3, 1]), [seat.gpu_ids for seat in group.seats]])
        WorkerGroup(Trainer, size=5).close()  # so the GPUs were given back
    """
    ranks, some, seats = cluster.python(WHERE, TRAINER, job).value
    by_node = sorted([(rank["GROUP_RANK"], rank["gpu"]) for rank in ranks])
    assert [rank["gpu"] for rank in ranks] == [gpu for _, gpu in by_node] in ([4, 5, 6, 0, 1], [0, 1, 4, 5, 6])
    for number, rank in enumerate(ranks):
        visible = rank["visible"].split(",")
        assert visible in (["4", "5", "6"], ["0", "1"]) and rank["LOCAL_WORLD_SIZE"] == str(len(visible))
        assert [visible[int(rank["local_rank"])]] == rank["assigned"] == seats[number] == [str(rank["gpu"])]
        assert (rank["RANK"], rank["WORLD_SIZE"], rank["noset"], rank["greeting"]) == (str(number), "5", "1", "hi")
    assert len({(rank["MASTER_ADDR"], rank["MASTER_PORT"]) for rank in ranks}) == 1
    assert some == [ranks[3], ranks[1]]


def test_shared_shows_the_groups_gpus_and_other_actors_keep_their_mask(cluster):
    job = """
        with WorkerGroup(Trainer, 2, EnvPolicy("shared")) as group:
            emit([group.call("report"), group.call("child", ranks=[0]) + reports([Probe.remote()])])
    """
    ranks, outsiders = cluster.python(WHERE, TRAINER, job).value
    assert [(rank["visible"], rank["local_rank"]) for rank in ranks] == [
        (f"{ranks[0]['gpu']},{ranks[1]['gpu']}", local_rank) for local_rank in "01"
    ]
    assert all([outsider["visible"]] == outsider["assigned"] and not outsider["noset"] for outsider in outsiders)


def test_under_job_wide_noset_the_members_are_on_different_gpus(cluster):
    job = TRAINER.replace("ray.init()", f"ray.init(runtime_env={{'env_vars': {{'{NOSET}': '1'}}}})")
    ranks = cluster.python(WHERE, job, "emit(WorkerGroup(Trainer, 4).call('report'))").value
    assert len({rank["gpu"] for rank in ranks}) == 4


def test_failures_name_their_rank_and_nobody_waits_for_the_rest(cluster):
    job = """
        def failure(action):
            try:
                action()
            except RaygpuError as error:
                return [getattr(error, "rank", None), str(error)]

        emit(failure(lambda: WorkerGroup(Trainer, 6)))
        emit(failure(lambda: WorkerGroup(Trainer, 1, env={"TEST_GPUS": "0"})))
        with WorkerGroup(Trainer, 2) as group:
            emit(failure(lambda: group.call("report", ranks=[2])))
            emit(failure(lambda: group.call("collective", dying=1)))
            emit(failure(lambda: group.call("report", ranks=[0], timeout=0.2)))
        emit(failure(lambda: group.call("report")))
    """
    result = cluster.python(WHERE, TRAINER, job)
    expected = [
        (None, "needs 6 GPU, and the cluster has 5"),
        (0, "No CUDA GPUs"),
        (None, "ranks 0 to 1, not 2"),
        (1, "rank 1 of Trainer"),
        (0, "took over 0.2 s"),
        (None, "closed"),
    ]
    assert result.code == 0, result
    for (rank, message), (expected_rank, words) in zip(result.values, expected, strict=True):
        assert rank == expected_rank and words in message, message


def test_a_typed_profile_is_collected_when_the_group_closes(cluster, tmp_path):
    job = f"""
        profile = ProfileConfig(tools="nsys", steps="1", step_on="report", ranks=[1], out={str(tmp_path)!r})
        with WorkerGroup(Trainer, 2, profile=profile, env={{"RAYGPU_NSYS": {nsys_path()!r}}}) as group:
            group.call("report")
        emit(os.listdir({str(tmp_path / "nsys")!r}))
    """
    assert cluster.python(WHERE, TRAINER, job).value == ["rank-1.nsys-rep"]
    assert [(line["rank"], line["status"]) for line in lines_of(tmp_path)] == [(1, "complete")]
