"""A quantized checkpoint that needs no format plugin."""

import math

from gpu_check.quantized import random_matrix
from hookspecs.checkpoints import StoredTensor
from hookspecs.tensor_files import TensorFiles


class PartlyQuantized(TensorFiles):
    """A folder's checkpoint, with a random matrix for each whose name has the text `only`."""

    def __init__(self, folder, form, only):
        super().__init__(folder)
        self._form = form
        for name, stored in self.stored.items():
            if only in name and len(stored.shape) == 2:
                self.stored[name] = StoredTensor(stored.shape, None, math.prod(stored.shape))

    def read(self, name):
        if not (stored := self.stored[name]).packed_bytes:
            return super().read(name)
        return random_matrix(self._form, *stored.shape, sorted(self.stored).index(name))
