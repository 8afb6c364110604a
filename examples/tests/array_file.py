"""Weights from NumPy arrays, for the tests that run without the safetensors package."""

import keyrail as kr


class ArrayFile(dict):
    """Arrays by name, with the methods of a `kr.SafetensorsFile`."""

    def shape(self, name):
        return self[name].shape

    def read(self, name, rows, *, device):
        return kr.asarray(self[name][rows], device=device, copy=True)
