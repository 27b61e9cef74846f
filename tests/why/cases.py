"""Short logs, each with the cause and the ranks that it decides. The labels are model-labelled."""

from tests.why.messages import (
    OOM,
    PEER_GONE,
    TORCH,
    actor,
    actor_died,
    dump_signal,
    each,
    folded,
    log,
    nccl,
    nccl_failed,
    rank,
    steps,
    task_error,
    timeout,
    torchrun,
    traceback,
    worker_died,
    xid,
)

CASES = {}
WORLD = "0 PG GUID 0(default_pg)"
BAD_VALUE = "ValueError: too many values"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
SEGFAULT = "*** SIGSEGV received at time=1 on cpu 3 ***\nFatal Python error: Segmentation fault"
ABORT = "*** SIGABRT received at time=1 on cpu 3 ***\nFatal Python error: Aborted"
OOM_KILL = "[881.5] Memory cgroup out of memory: Killed process 702 (python) total-vm:9kB, anon-rss:8kB"
RETRIES = nccl("NET/IB : Got completion from peer 10.0.0.2<41> with status=12 opcode=0 len=0 vendor err 129 (Recv)")
NO_NODE = "(autoscaler +6s) Error: No available node types can fulfill resource request {'GPU': 8.0}."
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n"
NO_ID = (
    "torch.distributed.DistBackendError: [{}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via "
    "c10d key-value store by key '0', but store->get('0') got error: {}"
)


def case(name, cause, ranks, *parts):
    assert name not in CASES
    CASES[name] = log(*parts), cause, ranks


def timeouts(*numbers, **options):
    return "\n".join(timeout(number, **options) for number in numbers)


# Exceptions
case(
    "raises, peers lose it",
    "exception",
    [1],
    rank(1, traceback(BAD_VALUE)),
    rank(0, traceback(PEER_GONE)),
    torchrun(0, 1),
)
case("victim is printed first", "exception", [1], rank(0, traceback(PEER_GONE)), rank(1, traceback(BAD_VALUE)))
case("time-out is printed first", "exception", [3], timeouts(0, 1, 2), rank(3, traceback(BAD_VALUE)))
case("rank only in torchrun's summary", "exception", [10], traceback("KeyError: 'x'"), torchrun(10, 1, local=2))
case("all ranks raise", "exception", [], *(rank(number, traceback(BAD_VALUE)) for number in range(4)), torchrun(2, 1))
case(
    "two of eight raise",
    "exception",
    [1, 5],
    "world_size=8",
    *(rank(number, traceback(BAD_VALUE)) for number in (1, 5)),
)
case("bare assertion", "exception", [2], rank(2, traceback("AssertionError")), torchrun(2, 1))
case("class of any name", "exception", [2], rank(2, traceback("shards.reader.BadShard: 17")), timeouts(0, 1, 3))
case(
    "own download fails",
    "exception",
    [2],
    rank(2, traceback("ConnectionResetError: [Errno 104] Connection reset by peer", "/env/lib/python3.11/ssl.py")),
    timeouts(0, 1, 3),
)
case("disk is full", "exception", [0], rank(0, traceback("OSError: [Errno 28] No space left on device: '/ckpt/a.pt'")))
case(
    "tensor left on the CPU",
    "exception",
    [],
    traceback(
        "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
    ),
)
case(
    "interleaved tracebacks",
    "exception",
    [1],
    *(
        line
        for pair in zip(
            rank(0, traceback(PEER_GONE)).split("\n"), rank(1, traceback(BAD_VALUE)).split("\n"), strict=True
        )
        for line in pair
    ),
)
case(
    "same pid on two nodes",
    "exception",
    [9],
    actor(40, "[rank1]: ready"),
    actor(40, "[rank9]: ready", ip="10.0.0.2"),
    task_error(40, BAD_VALUE, ip="10.0.0.2"),
)
case("rank in the actor's name", "exception", [6], actor(40, "ready", name="Policy[rank=6]"), task_error(40, BAD_VALUE))
case(
    "Ray Train's snippet",
    "exception",
    [3],
    "[Rank 3 Error Snippet]:",
    traceback(BAD_VALUE, caught=True),
    traceback("ray.train.WorkerGroupError: Training failed due to worker errors:"),
)
case(
    "Ray Train's older form",
    "exception",
    [1],
    "Training failed due to worker errors:\n[Rank 1]",
    traceback(BAD_VALUE, caught=True),
)
case(
    "Ray Train, two ranks",
    "exception",
    [1, 2],
    "world_size=4\n[Rank 1,2 Error Snippet]:",
    traceback(BAD_VALUE, caught=True),
)
case(
    "spawn",
    "exception",
    [1],
    traceback("torch.multiprocessing.spawn.ProcessRaisedException: \n"),
    "-- Process 1 terminated with the following error:",
    traceback(BAD_VALUE, caught=True),
)
case(
    "data loader",
    "exception",
    [4],
    rank(
        4,
        traceback("KeyError: Caught KeyError in DataLoader worker process 0."),
        "Original " + traceback("KeyError: 'image'", caught=True),
    ),
)
case(
    "bar is redrawn after it",
    "exception",
    [],
    " 10%|#  | 5/50 [00:05<00:45]" + traceback(BAD_VALUE, caught=True),
    " 10%|#  | 5/50 [00:06<00:50]",
)
case("script says done anyway", "exception", [], steps(1, 3), traceback(BAD_VALUE), "Training finished")
case("buffered output comes last", "exception", [1], rank(1, traceback(BAD_VALUE)), steps(1, 5), torchrun(1, 1))
case(
    "kernel fault aborts the watchdog",
    "exception",
    [5],
    f"[rank5]:[E ProcessGroupNCCL.cpp:1] watchdog thread terminated with exception: {ILLEGAL}",
    torchrun(5, -6),
    xid(13, "Graphics SM Warp Exception", 705),
    xid(43, "Ch 08", 705),
)
case("old hardware fault, new bug", "exception", [0], xid(48, "double bit error"), rank(0, traceback(BAD_VALUE)))
case(
    "survives one error, dies of another",
    "exception",
    [2],
    rank(1, traceback(OOM, caught=True)),
    steps(1, 3),
    rank(2, traceback(BAD_VALUE)),
)
case(
    "retries after OOM, then dies",
    "exception",
    [2],
    "[rank1]: CUDA out of memory, retrying with batch size 4",
    rank(2, traceback(BAD_VALUE)),
)
case("gets its GPUs, then raises", "exception", [], NO_NODE, task_error(40, BAD_VALUE))
case(
    "srun's labels",
    "exception",
    [5],
    each(" 4: ", traceback(PEER_GONE)),
    each(" 5: ", traceback(BAD_VALUE)),
    "srun: error: n2: task 5: Exited with exit code 1",
)
case("srun starts torchrun", "exception", [9], each("1: ", traceback(BAD_VALUE), torchrun(9, 1, local=1)))
case("unknown prefix", "exception", [], each("trainer-1  | ", traceback(BAD_VALUE)))
case(
    "vLLM's worker",
    "exception",
    [1],
    actor(40, each("ERROR 01-02 03:04:05 [executor.py:5] ", traceback(BAD_VALUE, caught=True)), name="Worker_TP1"),
    traceback("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."),
)

# Memory
case("OOM in old torch", "cuda-oom", [3], traceback(OOM), torchrun(3, 1))
case("OOM inside NCCL", "cuda-oom", [2], rank(2, nccl_failed("Cuda failure 2 'out of memory'", "unhandled cuda error")))
case(
    "OOM in cuBLAS",
    "cuda-oom",
    [],
    task_error(40, "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
)
case("OOM in a handler", "cuda-oom", [1], rank(1, traceback("KeyError: 3", caught=True), CHAIN, traceback(OOM)))
case(
    "OOM is wrapped",
    "cuda-oom",
    [1],
    rank(1, traceback(OOM, caught=True), CHAIN, traceback("RuntimeError: step failed")),
)
case("OOM is folded", "cuda-oom", [], actor(40, rank(1, traceback(OOM))), folded(actor(41, rank(5, OOM)), 6))
case(
    "optional import fails first",
    "cuda-oom",
    [0],
    traceback("ModuleNotFoundError: No module named 'apex'", caught=True),
    rank(0, traceback(OOM)),
)
case(
    "no room for the cache",
    "cuda-oom",
    [],
    traceback("ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`"),
)
case(
    "SGLang's scheduler",
    "cuda-oom",
    [2],
    "[2025-01-02 03:04:05 TP2] Scheduler hit an exception: " + traceback(OOM, caught=True),
    "Killed",
)
case("kernel's OOM killer", "host-oom", [2], rank(0, traceback(PEER_GONE)), torchrun(2, -9), OOM_KILL)
case("OOM killer alone", "host-oom", [], OOM_KILL)
case(
    "OOM-killed pod",
    "host-oom",
    [],
    steps(1, 3),
    worker_died(40),
    actor_died(),
    "    Last State: Terminated\n      Reason:       OOMKilled",
)
case("older Slurm", "host-oom", [], steps(1, 2), "slurmstepd: error: Detected 2 oom-kill event(s) in StepId=7.batch.")
case(
    "newer memory monitor",
    "host-oom",
    [],
    traceback("ray.exceptions.OutOfMemoryError: 1 worker(s) were killed due to the node running low on memory."),
)
case(
    "malloc fails",
    "host-oom",
    [1],
    rank(1, traceback("RuntimeError: [enforce fail at alloc_cpu.cpp:117] DefaultCPUAllocator: can't allocate memory")),
)
case("MemoryError", "host-oom", [], traceback("MemoryError"))
case(
    "loader's bus error",
    "shm-full",
    [],
    traceback(
        "RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error. It is possible "
        "that dataloader's workers are out of shared memory."
    ),
    torchrun(1, 1),
)
case(
    "torch's shared tensor",
    "shm-full",
    [],
    traceback(
        "RuntimeError: unable to allocate shared memory(shm) for file </torch_1_2_3>: No space left on device (28)"
    ),
)
case(
    "segment, no reason given",
    "shm-full",
    [],
    nccl_failed("Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888)"),
)
case(
    "cuMem import",
    "cumem-host",
    [],
    nccl("Cuda failure 217 'peer access is not supported between these two devices'", at="transport/shm.cc:590"),
    nccl_failed(),
)
case(
    "cuMem allocation",
    "cumem-host",
    [],
    nccl("Cuda failure 1 'invalid argument'", at="include/alloc.h:48"),
    "node-a:700:750 [0] NCCL INFO transport/shm.cc:519 -> 1",
    nccl_failed(),
)
case(
    "cuMem probe crashes",
    "cumem-host",
    [],
    "Caught signal 11 (Segmentation fault)\n 3 0x4a1 ncclCuMemHostEnable()",
    torchrun(0, -11),
)

# Signals
case("SIGKILL", "crash", [10], rank(8, traceback(PEER_GONE)), torchrun(10, -9, local=2))
case("peers see the link break first", "crash", [3], "[rank0]: " + RETRIES, torchrun(3, -11))
case(
    "straggler is killed later",
    "crash",
    [1],
    torchrun(1, -11, stopped=[700]),
    "  rank      : 0 (local_rank: 0)\n  exitcode  : -9 (pid: 700)",
)
case(
    "death is announced first",
    "crash",
    [4],
    actor(40, "[rank4]: ready"),
    worker_died(40),
    actor_died(),
    actor(40, SEGFAULT),
)
case("abort of its own", "crash", [2], "free(): invalid pointer", torchrun(2, -6))
case(
    "srun's task",
    "crash",
    [6],
    "srun: error: n2: task 6: Segmentation fault (core dumped)",
    each("0: ", traceback(PEER_GONE)),
)
case(
    "spawned process",
    "crash",
    [2],
    traceback("torch.multiprocessing.spawn.ProcessExitedException: process 2 terminated with signal SIGSEGV"),
)
case("shell's word", "crash", [], steps(1, 2), "run.sh: line 4:  812 Killed                  python main.py")
case(
    "torchrun 1.13",
    "crash",
    [],
    "ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: -11) local_rank: 2 (pid: 702) of binary",
)

# Collectives
case("one is silent", "rank-absent", [5], timeouts(0, 1, 2, 3, 4, 6, 7, old=True), torchrun(1, -6))
case("the last is silent", "rank-absent", [3], timeouts(0, 1, 2), torchrun(1, -6, stopped=[700, 702, 703]))
case("one of two is silent", "rank-absent", [0], timeout(1), torchrun(1, -6, stopped=[700]))
case("counter is behind", "rank-absent", [12], timeout(1, group=WORLD), dump_signal(12, 49), dump_signal(3, 50))
case(
    "behind, with folded victims",
    "rank-absent",
    [0],
    actor(41, timeout(1, group=WORLD)),
    actor(40, dump_signal(0, 49)),
    folded(actor(42, timeout(2)), 6),
)
case(
    "desync report",
    "rank-absent",
    [7],
    timeout(0),
    "    [7] finished collective #49, but didn't join collective #50 (count from 1)",
)
case(
    "monitored barrier",
    "rank-absent",
    [1, 3],
    rank(0, traceback("RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 2000 ms", TORCH)),
)
case("no id from rank 0", "rank-absent", [0], rank(1, traceback(NO_ID.format(1, "wait timeout after 600000ms"), TORCH)))
case(
    "no id from the lower rank of a pair",
    "rank-absent",
    [1],
    rank(2, traceback(NO_ID.format(2, "Timeout waiting for key").replace("'0'", "'1:2'"), TORCH)),
)
case("no id in a subgroup", "rank-absent", [], rank(5, traceback(NO_ID.format(1, "Socket Timeout"), TORCH)))
case(
    "gloo waits",
    "rank-absent",
    [2],
    *(
        rank(
            number,
            traceback(
                "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for "
                "recv operation to complete",
                TORCH,
            ),
        )
        for number in (0, 1)
    ),
    rank(3, traceback(PEER_GONE)),
    torchrun(0, 1, stopped=[701, 702, 703]),
)
case("all came", "collective-timeout", [], timeouts(0, 1, 2, 3), torchrun(1, -6))
case("one node of two", "collective-timeout", [], "world_size=8", timeouts(4, 5, 6, 7))
case("last node of four is missing", "collective-timeout", [], "world_size=32", timeouts(*range(24)))
case("excerpt", "collective-timeout", [], timeouts(1, 6))
case("silent, but it enqueued", "collective-timeout", [], timeouts(1, 2, 3, group=WORLD), dump_signal(0, 50))
case(
    "the first NCCL group is a subgroup",
    "rank-absent",
    [3],
    timeout(2, group_rank=0, group="0 PG GUID 2(tp)"),
    dump_signal(3, 49).replace(f"{WORLD} Rank 3", "0 PG GUID 2(tp) Rank 1"),
)
case(
    "counter of another group",
    "collective-timeout",
    [],
    timeout(5, group_rank=1, group="3 PG GUID 9(tp)"),
    dump_signal(0, 7),
)
case("pipeline stages differ", "collective-timeout", [], timeout(0, op="SEND"), timeouts(1, 2, 3, op="RECV"))
case(
    "groups differ",
    "collective-timeout",
    [],
    timeouts(0, 1, group="1 PG GUID 1"),
    *(timeout(number, size=9, group_rank=number - 2, group="1 PG GUID 2") for number in (2, 3)),
)
case(
    "roles differ",
    "collective-timeout",
    [],
    actor(40, timeouts(0, 1, group=WORLD)),
    actor(50, timeout(2, op="BROADCAST", group=WORLD), name="Critic"),
)
case(
    "death is announced before its time-out",
    "collective-timeout",
    [],
    worker_died(41),
    actor(41, timeout(1), ABORT),
    actor_died(),
)
case("its abort is announced before", "collective-timeout", [], actor(41, ABORT), actor(41, timeout(1)))
case("another op", "collective-mismatch", [2], timeouts(0, 1, 3), timeout(2, op="BROADCAST"))
case("another size", "collective-mismatch", [0], timeout(0, size=1), timeouts(1, 2, 3))
case("one against one", "collective-mismatch", [], timeout(0), timeout(1, op="ALLGATHER"))
case(
    "odd one among folded lines",
    "collective-mismatch",
    [0],
    actor(40, timeout(0, op="BROADCAST")),
    actor(41, timeout(1)),
    folded(actor(47, timeout(7)), 6),
)
case(
    "older fingerprint",
    "collective-mismatch",
    [],
    traceback(
        "RuntimeError: Detected mismatch between collectives on ranks. Rank 0 is running "
        "inconsistent collective: CollectiveFingerPrint(OpType=BARRIER)"
    ),
)
case(
    "gloo aborts the innocent",
    "collective-mismatch",
    [],
    "  what():  [enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 64 vs 16",
    torchrun(0, -6),
)

# Machines
case(
    "retries exceeded",
    "network",
    [],
    RETRIES,
    rank(0, nccl_failed(kind="remote process exited or there was a network error")),
    torchrun(0, -6),
)
case(
    "newest completion",
    "network",
    [],
    nccl("NET/IB: Got completion from peer 10.0.0.2<41> with status=IBV_WC_RETRY_EXC_ERR(12)"),
    timeouts(0, 1, 2, 3),
)
case(
    "wrong interface",
    "network",
    [],
    nccl_failed("socketStartConnect: Connect to 172.17.0.1<4100> failed : Software caused connection abort"),
)
case(
    "gives up connecting",
    "network",
    [],
    nccl("socketPollConnect: connect to 10.0.0.2<41> returned No route to host, exceeded error retry count (35)"),
    nccl_failed(),
)
case("no interface", "network", [], nccl_failed("Bootstrap : no socket interface found"))
case(
    "gloo on loopback",
    "network",
    [],
    traceback("RuntimeError: [gloo/transport/tcp/pair.cc:799] connect [127.0.1.1]:4100: Connection refused", TORCH),
)
case(
    "store is out of reach",
    "network",
    [],
    traceback(
        "torch.distributed.DistNetworkError: The client socket has timed out after 60000ms while "
        "trying to connect to (head, 29500).",
        TORCH,
    ),
)
case(
    "fabric is not up",
    "driver",
    [],
    traceback("RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"),
)
case("library mismatch", "driver", [], "Failed to initialize NVML: Driver/library version mismatch", nccl_failed())
case(
    "old driver, only a warning",
    "driver",
    [],
    "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 11040).",
    traceback("ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!"),
)
case(
    "old driver in NCCL",
    "driver",
    [],
    nccl_failed("Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'"),
)
case(
    "NVLink error",
    "gpu-hardware",
    [6],
    rank(6, traceback("RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution")),
    timeouts(0, 1),
)
case(
    "Xid explains a kernel's fault",
    "gpu-hardware",
    [3],
    rank(3, traceback(ILLEGAL)),
    xid(95, "Uncontained: FBHUB. RST: Yes"),
)
case(
    "Xid explains a time-out",
    "gpu-hardware",
    [],
    timeouts(0, 1, 2),
    xid(119, "Timeout after 6s of waiting for RPC response from GPU0 GSP!"),
)
case(
    "two ranks, one GPU",
    "wrong-device",
    [0, 1],
    nccl_failed("Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 3b000"),
)
case(
    "more ranks than GPUs",
    "wrong-device",
    [2, 3],
    *(rank(number, traceback("RuntimeError: CUDA error: invalid device ordinal")) for number in (2, 3)),
    torchrun(2, 1, stopped=[700, 701]),
)
case("no node fits", "unschedulable", [], NO_NODE)
case(
    "waits until the time limit",
    "unschedulable",
    [],
    NO_NODE,
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO TIME LIMIT ***",
)
case(
    "waits, then gives up",
    "unschedulable",
    [],
    NO_NODE,
    traceback("ray.exceptions.GetTimeoutError: Get timed out: some object(s) not ready."),
)
case(
    "waits, then raises", "unschedulable", [], NO_NODE, traceback("AssertionError: failed to get register_center_actor")
)
case(
    "older Ray's warning",
    "unschedulable",
    [],
    "(scheduler +9s) Warning: The following resource request cannot be scheduled right now: {'GPU': 1.0}.",
)

# Ranks that a message counts within its own group, and DDP's check of the models
PARAMS = (
    "RuntimeError: DDP expects same model across all ranks, but Rank {} has {} params, while rank {} has "
    "inconsistent {} params."
)
CALLS = (
    "RuntimeError: Detected mismatch between collectives on ranks. Rank {} is running collective: "
    "CollectiveFingerPrint(OpType=A), but Rank 2 is running collective: CollectiveFingerPrint(OpType=B)."
)


def raises(number, error):
    return rank(number, traceback(error, TORCH))


case("one model differs", "collective-mismatch", [0], *(raises(own, PARAMS.format(own, 9, 0, 7)) for own in (1, 2, 3)))
case(
    "only the odd models are heard",
    "collective-mismatch",
    [],
    "world_size=8",
    *(raises(own, PARAMS.format(own, 9, 0, 7)) for own in (2, 3)),
)
case("DDP reads no parameters", "unknown", [], *(raises(own, PARAMS.format(own, 9, 0, 0)) for own in (1, 2, 3)))
case("DDP waits for a rank that raised", "exception", [0], raises(1, PARAMS.format(1, 9, 0, 0)), raises(0, BAD_VALUE))
case("mismatch in a subgroup", "collective-mismatch", [], *(raises(4 + own, CALLS.format(own)) for own in (0, 1, 3)))
case(
    "one GPU twice in a subgroup",
    "wrong-device",
    [],
    rank(5, nccl_failed("Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 3b000")),
)
case(
    "monitored barrier of a subgroup",
    "rank-absent",
    [],
    raises(4, "RuntimeError: [Rank 0]: Rank 1 failed to pass monitoredBarrier in 2000 ms"),
)
case(
    "size that never arrived",
    "unknown",
    [],
    raises(1, "torch.OutOfMemoryError: Tried to allocate more than 1EB memory."),
)
case("pickle that never arrived", "collective-timeout", [], timeout(1), raises(3, "_pickle.UnpicklingError: bad key"))
case("damaged checkpoint", "exception", [3], timeout(1), rank(3, traceback("_pickle.UnpicklingError: bad key")))

# Launchers and schedulers
for nodes, ranks in ((1, [1]), (2, [])):
    case(
        f"DeepSpeed on {nodes} nodes",
        "crash",
        ranks,
        f"[launch.py:151:main] nnodes={nodes}, num_local_procs=2, node_rank={nodes - 1}",
        *(f"process 70{own} spawned with command: ['python', 'a.py', '--local_rank={own}']" for own in (0, 1)),
        "[node-a:701  :0:755] Caught signal 11 (Segmentation fault: address not mapped to object at address 0x8)",
        "['python', 'a.py', '--local_rank=1'] exits with return code = -11",
    )
case(
    "loader's last words end in a NUL",
    "shm-full",
    [],
    "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).",
    "\0" + traceback("RuntimeError: DataLoader worker (pid(s) 5) exited unexpectedly"),
)
case(
    "Slurm's own memory check",
    "host-oom",
    [],
    "slurmstepd: error: StepId=7.0 exceeded memory limit (9 > 8), being killed",
)
case(
    "pod is evicted for its disk",
    "unknown",
    [],
    steps(1, 3),
    "Message: The node was low on resource: ephemeral-storage.",
)
case(
    "older kernel kills a child",
    "host-oom",
    [2],
    actor(700, "[rank0]: ready"),
    actor(702, "[rank2]: ready"),
    worker_died(702),
    "[881.5] Out of memory: Kill process 700 (python) score 900 or sacrifice child",
    "[881.6] Killed process 702 (python) total-vm:9kB, anon-rss:8kB",
)
case("fatal link error", "gpu-hardware", [], "NVRM: Xid (PCI:0000:3b:00): 145, RLW_RXPIPE Fatal XC0 i0 Link 02")
case(
    "link error that is not fatal", "unknown", [], "NVRM: Xid (PCI:0000:3b:00): 145, RLW_RXPIPE Nonfatal XC0 i0 Link 02"
)

# The kernel's log reaches back before the job, which fails on 2 January
FAULTS = log(rank(3, traceback(ILLEGAL)), torchrun(3, 1))
LOST = "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
for stamp in ("[Fri Dec 20 03:04:05 2024]", "Dec  2 03:04:05 node-a kernel:", "2025-01-09T03:04:05,000000+00:00"):
    case(f"another job's Xid at {stamp}", "exception", [3], FAULTS, f"{stamp} {LOST}")
case("Xid in another time zone", "gpu-hardware", [3], FAULTS, f"[Wed Jan  1 19:04:05 2025] {LOST}")
case("old Xid, and a new one", "gpu-hardware", [3], FAULTS, f"Dec 20 03:04:05 {LOST}", f"Jan  2 03:04:05 {LOST}")
case("another program's OOM kill", "collective-timeout", [], timeout(0), OOM_KILL.replace("python", "java"))
case("another program's crash", "unknown", [], worker_died(40), "[88.1] snapd[911]: segfault at 0 ip 7f sp 7f error 4")
case("OOM kill of a renamed rank", "host-oom", [2], torchrun(2, -9), OOM_KILL.replace("python", "finetune"))
case("old OOM kill", "crash", [1], torchrun(1, -9), f"Dec 20 03:04:05 node-a kernel: {OOM_KILL}")
case("old Xid beside steps", "none", [], each("2025-01-02 03:04:05 ", steps(1, 3)), f"Dec 20 03:04:05 {LOST}")

# Healthy
case("skips a batch", "none", [], steps(1, 2), rank(1, traceback(OOM, caught=True)), steps(3, 3))
case("restarted by torchrun", "none", [], timeouts(0, 1), torchrun(1, -6), steps(1, 3), "Training finished")
case("task is retried", "none", [], worker_died(40), steps(1, 1), "Job 'raysubmit_1' succeeded")
case(
    "noise at exit",
    "none",
    [],
    steps(1, 3),
    "Exception ignored in: <function Pool.__del__ at 0x7f>",
    traceback("TypeError: 'NoneType' object is not callable", caught=True),
)
case(
    "store closes at exit",
    "none",
    [],
    steps(1, 3),
    "Training finished",
    "[rank1]:[W102 03:04:05.1 TCPStore.cpp:125] [c10d] recvValue failed: Connection reset by peer",
)
case(
    "compiler falls back",
    "none",
    [],
    steps(1, 2),
    each("W0102 03:04:05.000 9 convert_frame.py:1] ", traceback(BAD_VALUE, caught=True)),
)
case(
    "corrected errors",
    "none",
    [],
    xid(63, "Row Remapper: New row marked for remapping"),
    xid(92, "High single-bit ECC error rate"),
    steps(1, 2),
)
case(
    "no worker was OOM-killed",
    "none",
    [],
    steps(1, 2),
    "(raylet) node_manager.cc:1: 0 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed",
)
case(
    "one bad request",
    "none",
    [],
    traceback(BAD_VALUE, caught=True),
    'INFO: 10.0.0.9:5 - "POST /v1/chat HTTP/1.1" 200 OK',
)
case("cluster grows", "none", [], NO_NODE, "(autoscaler +90s) Resized to 64 CPUs, 8 GPUs.", steps(1, 1))
case("another job's OOM kill", "none", [], steps(1, 2), "Training finished", OOM_KILL)

# Not decided
case("only Ray's guesses", "unknown", [], steps(1, 3), worker_died(40), actor_died())
case("silent death, then time-outs", "unknown", [], worker_died(40), actor(41, timeout(1)))
case("only victims", "unknown", [], rank(0, traceback(PEER_GONE)), torchrun(0, 1))
case(
    "victim's abort",
    "unknown",
    [],
    "[rank0]:[E ProcessGroupNCCL.cpp:1] NCCL error: remote process exited or there was a network error",
    torchrun(0, -6),
)
case("store's owner has gone", "unknown", [], rank(1, traceback(NO_ID.format(1, "Connection reset by peer"), TORCH)))
case("NCCL gives no reason", "unknown", [], nccl_failed())
case("no GPU, no reason", "unknown", [], task_error(40, "RuntimeError: No CUDA GPUs are available"))
case(
    "pre-empted",
    "unknown",
    [],
    steps(1, 3),
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO PREEMPTION ***",
    "srun: error: n1: task 0: Killed",
)
case(
    "lost node",
    "unknown",
    [],
    "(raylet) The node with node id: ab has been marked dead because the detector has missed too many heartbeats",
    actor_died(),
)
case("exit code alone", "unknown", [], steps(1, 3), torchrun(1, 1))
case("stops at the start", "unknown", [], "NCCL version 2.21.5+cuda12.4")
case("error of another program", "unknown", [], steps(1, 3), "FATAL could not mount /data")
case("program's Xid alone", "unknown", [], xid(31, "MMU Fault", 700))
case(
    "goes on in other words",
    "unknown",
    [],
    traceback(BAD_VALUE, caught=True),
    "shard 1 written",
    "shard 2 written",
    "shard 3 written",
)
case("healthy kernel log", "unknown", [], "[1.5] nvidia-uvm: Loaded the UVM driver", xid(63, "Row Remapper: New row"))
case("gap in a short excerpt", "collective-timeout", [], timeouts(0, 1, 3))
case("size from the command line", "rank-absent", [3], "+ torchrun --nproc-per-node 4 main.py", timeouts(0, 1, 2))
case(
    "segment that CUDA refuses",
    "unknown",
    [],
    nccl_failed("Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888)", "unhandled cuda error"),
)
case("pod's exit code", "crash", [], steps(1, 2), "      Reason:       Error\n      Exit Code:    139")
case("engine stalls", "unknown", [], steps(1, 2), "INFO No available shared memory broadcast block found in 60 seconds")
SOLUTION = 'Traceback (most recent call last):\n  File "<solution>", line 1, in <module>\nNameError: x'
case("model's program fails, a worker crashes", "crash", [], actor(40, SOLUTION), actor(41, SEGFAULT))
case(
    "caught error, a step, a time-out",
    "collective-timeout",
    [],
    actor(40, traceback(BAD_VALUE, caught=True), steps(1, 1)),
    timeout(1),
)
case(
    "caught OOM, a step, a silent death",
    "unknown",
    [],
    traceback(OOM, caught=True),
    steps(1, 1),
    worker_died(41),
    actor_died(),
)
case(
    "batch size is probed",
    "exception",
    [1],
    "CUDA out of memory at 64, trying batch size 32",
    rank(1, traceback(BAD_VALUE)),
)
case(
    "time limit under srun",
    "unknown",
    [],
    each("0: ", steps(1, 2), "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2025-01-02T03:04:05 ***"),
    "srun: error: n1: task 1: Killed",
)
case("restarted under srun", "none", [], each("1: ", torchrun(9, -11, local=1)), each("0: ", steps(1, 3)))
case(
    "loader is killed",
    "crash",
    [2],
    rank(
        2,
        traceback("_queue.Empty", "/env/lib/python3.11/queue.py", caught=True),
        CHAIN,
        traceback("RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed. "),
    ),
)
