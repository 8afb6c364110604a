"""A header of odd length, as in GPT-2's checkpoint, leaves a mapped file's tensors misaligned."""

from __future__ import annotations

from pathlib import Path

import torch


def align_if_mapped(tensor: torch.Tensor) -> None:
    """Moves a misaligned storage out of a privately mapped file, under all of its tensors.

    Any other memory stays, since its owner may write to it.
    """
    address = tensor.const_data_ptr()
    if address % tensor.itemsize == 0 or not _is_in_private_file(address):
        return
    storage = tensor.untyped_storage()
    other = storage.clone()
    storage._swap_data_ptr_(other)
    storage._keyrail_mapped = other  # An earlier NumPy view still points into it.


def _is_in_private_file(address: int) -> bool:
    try:
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return False
    for mapping in mappings:
        addresses, permissions, _, _, inode = mapping.split()[:5]
        begin, end = (int(number, 16) for number in addresses.split(b"-"))
        if begin <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False
