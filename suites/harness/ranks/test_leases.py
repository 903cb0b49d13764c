"""The GPU pool, with real processes over a stated list of devices."""

import os
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fusecheck
from fusecheck import FusecheckError
from fusecheck.ranks import warm
from fusecheck.ranks.leases import GpuPool
from fusecheck.targets.gpus import device_model, find_gpus

pytestmark = pytest.mark.starts_ranks

EIGHT = [f"GPU-{i}" for i in range(8)]
HOLDER = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from fusecheck.ranks.leases import GpuPool
lease = GpuPool(sys.argv[4:], pathlib.Path(sys.argv[2])).acquire(int(sys.argv[3]))
print(*lease.devices, flush=True)
input()
"""


@pytest.fixture
def ask(tmp_path):
    """Starts a process that asks for GPUs, and returns once it holds them or is in the queue."""
    processes = []

    def start(count, visible=EIGHT):
        home, queue = Path(fusecheck.__file__).parents[1], set(tmp_path.glob("wait-*"))
        command = [sys.executable, "-c", HOLDER, home, tmp_path, str(count), *visible]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        processes.append(process)
        while is_waiting(process, 0.05) and set(tmp_path.glob("wait-*")) <= queue:
            pass
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def is_waiting(process, seconds=0.5):
    return not select.select([process.stdout], [], [], seconds)[0]


def devices(process):
    assert not is_waiting(process, 30)
    return set(process.stdout.readline().split())


def test_two_halves_run_side_by_side_and_a_whole_waits_its_turn(ask):
    first, second = ask(4), ask(4)
    assert devices(first) | devices(second) == set(EIGHT)
    whole, latecomer = ask(8), ask(4)
    first.communicate("\n")
    assert is_waiting(whole) and is_waiting(latecomer), "the latecomer jumped the queue"
    second.communicate("\n")
    assert devices(whole) == set(EIGHT)
    whole.communicate("\n")
    assert len(devices(latecomer)) == 4


def test_a_dead_holder_or_waiter_blocks_nobody(ask):
    holder, waiter, last = ask(8), ask(8), ask(1)
    waiter.kill()
    holder.kill()
    assert len(devices(last)) == 1


def test_runs_that_see_different_devices_share_one_pool(ask):
    assert devices(ask(2, EIGHT[2:4])) == set(EIGHT[2:4])
    assert is_waiting(ask(2, EIGHT[3:5]))
    assert devices(ask(2, EIGHT[:2])) == set(EIGHT[:2])


class Group:
    """Stands in for ranks, which would need the devices to exist."""

    worked = 0

    def __init__(self, target, size, variables):
        self.devices, self.closed = variables["CUDA_VISIBLE_DEVICES"].split(","), False

    def is_usable(self):
        return not self.closed

    def close(self):
        self.closed = True


def test_idle_ranks_give_way_and_busy_ones_do_not(ask, tmp_path):
    ranks = warm.WarmRanks("cuda", GpuPool(EIGHT, tmp_path), Group)
    with ranks.group(4) as group:
        assert len(group.devices) == 4
    time.sleep(warm.IDLE_SECONDS + 0.5)
    with ranks.group(4) as again:
        assert again is group
        waiter = ask(8)
        assert is_waiting(waiter, warm.IDLE_SECONDS + 0.5)
    assert devices(waiter) == set(EIGHT)
    assert group.closed


def test_a_run_that_is_never_idle_still_takes_turns(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(warm, "IDLE_SECONDS", 3600)
    monkeypatch.setattr(warm, "TURN_SECONDS", 0)
    ranks = warm.WarmRanks("cuda", GpuPool(EIGHT, tmp_path), Group)
    with ranks.group(4):
        waiter = ask(4, EIGHT[:4])
    with ranks.group(4) as group:
        assert (devices(waiter), group.devices) == (set(EIGHT[:4]), EIGHT[4:])
    ranks.close()


def test_more_ranks_than_gpus_take_them_all(tmp_path):
    ranks = warm.WarmRanks("cuda", GpuPool(EIGHT[:2], tmp_path), Group)
    with ranks.group(8) as group:
        assert group.devices == EIGHT[:2]
    ranks.close()


def test_visible_devices_by_index_and_by_uuid(monkeypatch):
    if not (gpus := find_gpus().gpus):
        pytest.skip("needs a GPU")
    for visible, expected in (
        ("0", 1),
        (gpus[-1].uuid, 1),
        (gpus[-1].uuid[:12], 1),
        ("", 0),
        ("99", 0),
    ):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        found = find_gpus().gpus
        assert len(found) == expected
        assert found == gpus[-1:] or not visible.startswith("GPU")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA GeForce RTX 4090", "geforce-rtx-4090"),
    ],
)
def test_device_models(name, model):
    assert device_model(name) == model


def test_a_linked_folder_is_not_followed(tmp_path):
    (private := tmp_path / "private").mkdir(0o700)
    (tmp_path / "leases").symlink_to(private)
    with pytest.raises(FusecheckError, match="symbolic link"):
        GpuPool(["gpu"], tmp_path / "leases").acquire(1)
    assert (private.stat().st_mode & 0o7777, [*private.iterdir()]) == (0o700, [])


def test_what_others_plant_in_the_folder_is_left_alone(tmp_path):
    (tmp_path / "secret").write_text("gpu")
    (tmp_path / "wait-0").symlink_to("secret")
    os.mkfifo(tmp_path / "wait-1")
    mode = tmp_path.stat().st_mode
    assert GpuPool(["gpu"], tmp_path).acquire(1).devices == ("gpu",)
    assert ((tmp_path / "secret").read_text(), tmp_path.stat().st_mode) == ("gpu", mode)
