"""Secrets, outputs that are no plain files, and messages from a store that others can reach."""

import os
import pickle
import shlex
from pathlib import Path

import pytest

from fusecheck import FusecheckError, RankError
from fusecheck.common import secrets, wire
from fusecheck.common.files import write_atomically
from fusecheck.ranks.assembly import Subject
from fusecheck.ranks.status import Snapshot, Status
from fusecheck.torchrun.barriers import PeerLeft


@pytest.mark.parametrize(
    "line",
    [
        "--hub_token=SECRET",
        "--wandb-api-key SECRET --lr 1",
        "--password '-SECRET and more'",
        "logger.apiKey=SECRET",
        "--aws_access_key_id SECRET",
        """--settings '{"client_secret": "SECRET", "seed": 1}'""",
        "--data https://me:SECRET@example.com/set",
        "--data 'https://example.com/set?sig=SECRET&page=1'",
        "--header 'Authorization: Bearer SECRET'",
        "--env HF_TOKEN=SECRET",
        "hf_SECRETSECRETSECRET",
        "--opts WANDB.API_KEY SECRET",
        """--settings '{"api_keys": ["SECRET"]}'""",
        "--database postgres://me:SECRET/too@example.com",
    ],
)
def test_secrets_are_hidden(line):
    assert "SECRET" not in secrets.hide(line, secrets.find(shlex.split(line)))


def test_other_arguments_stay():
    line = "--tokenizer gpt2 --max-tokens 512 --num-key-value-heads 8 --use-auth-token --lr 0.1"
    line += " --text_key text --train-tokens 1000000000 http://example.com:80/a@b"
    line += " tokens=[64,128] --warm-up-tokens (8,) --tokens 1.5e9 --eval-tokens 10B"
    assert not secrets.find(line.split())


def test_a_workloads_parameters_have_secrets_too():
    params = {"hf_token": "SECRET", "tokens": 2048}
    assert Subject.of_workload("model", "stock", params, {}).secrets == {"SECRET"}


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_atomically(pipe, "table")
    assert pipe.is_fifo() and os.read(reader, 9) == b"table"


def test_a_descriptor_that_the_shell_opened_is_appended_to(tmp_path):
    (log := tmp_path / "log").write_text("earlier ")
    with log.open("a") as file:
        write_atomically(Path(f"/dev/fd/{file.fileno()}"), "table")
    assert log.read_text() == "earlier table"


def test_what_ranks_tell_each_other_arrives_whole():
    status = Status(Snapshot("stack", issued={(0, 1): 3}))
    values = wire.decode(wire.encode((status, RankError(2, "hung", "there"), PeerLeft(1))))
    assert values[0] == status and values[2].rank == 1
    assert (type(values[1]), str(values[1])) == (RankError, "hung\nrank at fault: 2\nthere")


@pytest.mark.parametrize(
    "message",
    [
        pickle.dumps(print),
        b'{"error": ["os", "system", ["true"], {"dict": []}]}',
        b'{"data": ["fusecheck.plan.plan", "Path", {"dict": []}]}',
    ],
)
def test_a_forged_message_runs_nothing(message):
    with pytest.raises(FusecheckError, match="no rank wrote"):
        wire.decode(message)
