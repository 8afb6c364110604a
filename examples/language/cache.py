"""The keys and values of the tokens that a network has read."""

import keyrail as kr

# The cache grows by this many positions. A graph is compiled once for each capacity.
STEP = 256


class ContextFullError(ValueError):
    """The text has more tokens than the model can read."""


class Cache:
    """For each layer a tensor of (heads of keys and then of values, capacity, head size).

    Position i belongs to `tokens[i]`. Later ones are masked, so shortening `tokens` rewinds it.
    """

    def __init__(
        self, full_shape: tuple[int, int, int, int], dtype: kr.DType, device: kr.Device
    ) -> None:
        layers, heads, self.limit, size = full_shape
        self.tokens: list[int] = []
        self.layers = [kr.zeros((heads, 0, size), dtype, device=device) for _ in range(layers)]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def reserve(self, positions: int) -> None:
        if positions > self.limit:
            raise ContextFullError(
                f"the context is full: the text has {positions} tokens, "
                f"and the model reads at most {self.limit}"
            )
        # After Ctrl-C in the loop below, the first layers are larger than the last.
        capacity = max(-(-positions // STEP) * STEP, self.layers[0].shape[1])
        if capacity == self.layers[-1].shape[1]:
            return
        for i, old in enumerate(self.layers):
            heads, _, size = old.shape
            new = kr.zeros((heads, capacity, size), old.dtype, device=old.device)
            new[:, : len(self.tokens)] = old[:, : len(self.tokens)]
            self.layers[i] = new
            kr.empty_cache(old.device)  # Nothing will ask for the smaller blocks again.
