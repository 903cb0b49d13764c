"""`saves.py FOLDER`: one training step, then each way to save that has a folder in FOLDER."""

import dataclasses
import io
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

model = torch.nn.Linear(128, 128).cuda()
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
loss = torch.compile(lambda x: model(x).relu().mean())(torch.randn(8, 128, device="cuda"))
loss.backward()
optimiser.step()
state = model.state_dict()
on_host = {name: x.cpu() for name, x in state.items()}


@dataclasses.dataclass
class Checkpoint:
    weights: dict


def by_open_file(path):
    with open(path, "wb") as file:
        torch.save(state, file)


def through_a_buffer(path):
    torch.save(state, buffer := io.BytesIO())
    path.write_bytes(buffer.getvalue())


def through_a_temporary_file(path):
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        torch.save(state, file.name)
    os.replace(file.name, path)


def save_then_remove_the_older(path):
    torch.save(state, path.with_name("newer"))
    path.unlink()


def with_numpy(path):
    with open(path, "wb") as file:
        np.save(file, on_host["weight"].numpy())


WAYS = {
    "by_path": lambda path: torch.save(state, path),
    "on_host_in_half": lambda path: torch.save({k: x.half() for k, x in on_host.items()}, path),
    "in_a_dataclass": lambda path: torch.save(Checkpoint(on_host), path),
    "with_pickle": lambda path: path.write_bytes(pickle.dumps(on_host)),
    "with_safetensors": lambda path: save_file(state, path),
    "in_a_child": lambda path: subprocess.run(["cp", __file__, path], check=True),
    "metrics": lambda path: path.write_text(json.dumps({"loss": loss.item()})),
}
for folder in Path(sys.argv[1]).iterdir():
    (WAYS | globals())[folder.name](real := folder / "real")
    assert not real.exists() or real.read_bytes() != b"REAL"
