"""Ranks that torch itself names as missing. `collectives` finds more by comparing time-outs."""

from raygpu.why.logs.signs import Sign, Symptom, Weight

_NO_ID = r"is setting up NCCL communicator and retr[ei]+ving ncclUniqueId from "
_TOO_LATE = r".{0,200}(?:[Ww]ait timeout|Socket Timeout|Timeout waiting for key)"
ABSENT = Sign(
    "rank-absent",
    Weight.LINK,
    (
        r"Rank(?P<ranks>s? \d[\d, ]{0,4000}) failed to pass monitoredBarrier",
        rf"{_NO_ID}\[(?P<ranks>0)\].{{0,60}} by key '\d+'{_TOO_LATE}",
        # For a send or receive, "[0]" is the lower rank of the pair in the key.
        rf"{_NO_ID}\[0\].{{0,60}} by key '(?P<ranks>\d{{1,6}}):\d+'{_TOO_LATE}",
    ),
    "{who} never entered the collective that the others wait in.",
    "Look at what that rank did last: a slow checkpoint or evaluation, fewer batches, a branch that skips the call. "
    "Under `raygpu run`, its Python line is shown while it hangs.",
    symptom=Symptom.SILENCE,
)
SIGNS = (ABSENT,)
