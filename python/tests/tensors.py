"""Tensors as results. The slow tests run this with a Python that has PyTorch."""

import torch

from gpumart._data import decode, encode

for tensor in (
    torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T,
    torch.arange(9)[4:],
    torch.zeros(0, 3),
    torch.tensor(True),
    torch.tensor([1 + 2j]).conj(),
    torch.nn.Linear(2, 2).weight,
):
    arrived = decode(b"".join(encode({"it": tensor})))["it"]
    assert arrived.dtype == tensor.dtype and torch.equal(arrived, tensor), tensor
