"""A peer in another process is killed or stalled, and requests are cancelled. This process survives."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from paths import ROOT, SUPPORT

pytest.importorskip("nixl")
pytest.importorskip("paddle")

from transfer_node import PAGE, PATIENCE, Node, RemoteNode

REQUESTS = 60 * int(os.environ.get("FDA_TEST_ROUNDS", 1))  # 60 meet each fault once
TIMEOUT = 1.5  # long enough for a healthy peer on a loaded machine
TOKENS = 3 * PAGE + 5


@pytest.fixture
def start(request, monkeypatch):
    """Starts nodes. Within a host UCX writes straight into the peer's memory, unless it is held to TCP."""
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    monkeypatch.setenv("UCX_TLS", "tcp" if request.param == "tcp" else "all")
    nodes = []
    yield lambda kind, timeout: nodes.append(kind(timeout)) or nodes[-1]
    for node in reversed(nodes):
        node.kill() if isinstance(node, RemoteNode) else node.close()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def begin(source, target, request, count):
    source.send(request, TOKENS, target.receive(request, TOKENS))
    source.prefill({request: count})
    until(lambda: target.arrived(request)[:, : count // PAGE].all())


def assert_serves(here, there, request):
    for source, target in ((here, there), (there, here)):
        request += 1
        begin(source, target, request, TOKENS)
        assert source.outcome(request) is target.outcome(request) is None
    here.reap()
    there.reap()


@pytest.mark.long
@pytest.mark.parametrize("start", ["tcp"], indirect=True)
def test_a_killed_peer_fails_its_requests_and_their_pages_come_back(start):
    there, other, here = start(RemoteNode, TIMEOUT), start(RemoteNode, TIMEOUT), start(Node, PATIENCE * 2)
    other.reap()  # it has started
    begin(here, there, 1, PAGE)
    begin(there, here, 2, PAGE)
    there.kill()
    here.prefill({1: TOKENS})

    assert "connection to the receiver's rank 0 broke" in here.outcome(1)
    assert "connection to the sender's rank 0 broke" in here.outcome(2)
    assert_serves(here, other, 10)
    until(lambda: not here.reap())


@pytest.mark.long
@pytest.mark.parametrize("how", ["fork", "exec"])
@pytest.mark.parametrize("start", ["memory", "tcp"], indirect=True)
def test_a_child_does_not_hide_its_parents_death(start, how):
    there, here = start(RemoteNode, TIMEOUT), start(Node, PATIENCE * 2)
    begin(here, there, 1, PAGE)
    begin(there, here, 2, PAGE)
    unused = there.receive(3, TOKENS)
    child = there.leave_a_child(how)
    try:
        assert_serves(here, there, 10)
        there.kill()
        assert {here.transfers[request].wait(10) for request in (1, 2)} == {"failed"}
        assert all("connection" in here.outcome(request) for request in (1, 2))
        here.send(3, TOKENS, unused)  # a new connection finds nobody listening
        assert here.transfers[3].wait(10) == "failed"
        until(lambda: not here.reap())
    finally:
        os.kill(child, signal.SIGKILL)


FORKS = """
import os, socket, sys, pytest
from transfer_node import Node

node, (ours, theirs) = Node(60), socket.socketpair()
node.send(1, 40, Node(60).receive(1, 40))
ticket = node.receive(2, 40)
if not (child := os.fork()):
    for request in (1, 2):
        assert "belongs to the process that forked" in node.outcome(request)
    with pytest.raises(RuntimeError, match="Sender.send: the sender belongs to the process that forked"):
        node.send(3, 40, ticket)
    with pytest.raises(RuntimeError, match="spawn"):
        Node(60)
    theirs.send(b"other sockets stay open")
    node.sender.close()
    sys.exit()  # with every destructor
assert os.waitpid(child, 0)[1] == 0 and ours.recv(5) == b"other"
node.prefill({1: 40})
assert node.outcome(1) is None
"""


@pytest.mark.long
def test_a_forked_child_is_refused_the_endpoints_and_its_exit_leaves_them_working(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-c", FORKS]
    with subprocess.Popen(command, cwd=SUPPORT, start_new_session=True) as process:
        try:
            assert process.wait(PATIENCE) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.long
@pytest.mark.parametrize("start", ["memory"], indirect=True)
def test_killing_a_sender_that_has_stalled_costs_no_second_timeout(start):
    there, here = start(RemoteNode, 4), start(Node, 4)
    begin(there, here, 1, PAGE)
    there.signal(signal.SIGSTOP)
    assert "silent for 4 s" in here.outcome(1)
    there.kill()
    killed = time.monotonic()
    until(lambda: not here.reap())
    assert time.monotonic() - killed < 3


@pytest.mark.long
@pytest.mark.parametrize("start", ["memory"], indirect=True)
def test_a_stalled_peer_is_reported_and_its_late_write_finds_the_pages_still_held(start):
    there, other, here = start(RemoteNode, TIMEOUT), start(RemoteNode, TIMEOUT), start(Node, TIMEOUT)
    other.reap()
    begin(there, here, 2, PAGE)
    begin(here, there, 1, PAGE)
    there.freeze_at_next_write()
    there.pipe.send(("prefill", ({2: TOKENS},)))  # it may freeze before it can answer
    until(lambda: Path(f"/proc/{there.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T")
    here.prefill({1: TOKENS})

    assert here.outcome(1) == "the receiver's rank 0 has been silent for 1.5 s"
    assert here.outcome(2) == "the sender's rank 0 has been silent for 1.5 s"
    assert_serves(here, other, 10)
    time.sleep(TIMEOUT)  # by now a killed sender's pages would be free
    assert here.reap() == 4 and not here.arrived(2)[:, 1:].any()
    with pytest.raises(ValueError, match="another transfer still holds"):
        here.receiver.receive(here.sequences[2].pages, TOKENS)

    there.signal(signal.SIGCONT)
    there.answer()
    until(lambda: not here.transfers[2].holds_pages)
    assert here.arrived(2)[0].all() and not here.arrived(2)[1:, 1:].any()  # that write came, and no other
    assert there.outcome(2)
    until(lambda: not here.reap() and not there.reap())
    assert_serves(here, there, 20)


def resources(pids):
    """This process's, and the System V segments that any of those processes made."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    segments = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": sum(line.split()[1].endswith("s") for line in maps),
        "segments": sum(int(row[4]) in pids for row in segments),
        "files": len(list(Path("/dev/shm").glob("ucx*"))),
    }


def run_round(here, there, numbers, fault, chance):
    """Ten requests, either way, in two chunks with the fault between. Returns their errors as seen here."""
    there.reap()  # it has started
    lengths = {number: chance.randint(1, 6 * PAGE) for number in numbers}
    ends = {number: chance.sample([here, there], 2) for number in numbers}
    for number, (source, target) in ends.items():
        source.send(number, lengths[number], target.receive(number, lengths[number]))

    def prefill(node, count):
        node.prefill({n: count(lengths[n]) for n in numbers if ends[n][0] is node})

    for node in (here, there):
        prefill(node, lambda length: chance.randint(1, length))
    time.sleep(chance.choice([0, 0.002, 0.01]))
    for number in chance.sample(numbers, 5) if fault == "cancel" else []:
        chance.choice([here, there]).cancel(number)
        here.reap()
    if fault == "kill":
        there.kill()
    elif fault == "stall":
        there.signal(signal.SIGSTOP)
    else:
        prefill(there, int)
    prefill(here, int)
    errors = [here.outcome(number) for number in numbers]
    here.reap()
    if fault == "stall":
        there.signal(signal.SIGCONT)
        prefill(there, int)
    if fault != "kill":
        until(lambda: not there.reap())
    return errors


@pytest.mark.long
@pytest.mark.parametrize("start", ["memory", "tcp"], indirect=True)
def test_nothing_leaks_over_many_requests_with_faults_among_them(start):
    chance, timeout, pids = random.Random(0), 0.5, {os.getpid()}
    there, here = start(RemoteNode, timeout), start(Node, timeout)
    ends = (here.sender, here.receiver)

    def settle():
        pids.add(there.pid)
        there.kill()
        until(lambda: not here.reap() and not any(end._agent.peers or end._transfers() for end in ends))

    run_round(here, there, range(10), None, chance)  # opens what is opened once
    settle()
    before, there = resources(pids), start(RemoteNode, timeout)
    faults, outcomes = (
        ["cancel", None, "kill", None, "cancel", "stall", None, "cancel", None, None],
        Counter(),
    )
    for index in range(REQUESTS // 10):
        fault = faults[index % len(faults)]
        errors = run_round(here, there, range(10 * index + 10, 10 * index + 20), fault, chance)
        outcomes.update((fault, "failed" if error else "done") for error in errors)
        if fault == "kill":
            pids.add(there.pid)
            there = start(RemoteNode, timeout)
    settle()

    until(lambda: all(count <= before[kind] for kind, count in resources(pids).items()))
    print(outcomes, before, resources(pids))
    assert all(outcomes[fault, "failed"] for fault in ("cancel", "kill", "stall"))
    assert outcomes[None, "done"] > outcomes[None, "failed"]  # so short a timeout may fail a healthy request
