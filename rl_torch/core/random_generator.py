"""Random numbers that are the same on both engines."""

import ctypes

import numpy as np

from rl_torch.core.structs import Integer, Struct


class RandomGenerator(Struct):
    """Draws from a NumPy generator. Compiled code calls the generator's own C function, on its own state."""

    function_address = Integer()
    state_address = Integer()

    def __init__(self, generator: np.random.Generator) -> None:
        self.set_generator(generator)

    def set_generator(self, generator: np.random.Generator) -> None:
        if generator is not getattr(self, "generator", None):
            self.generator, interface = generator, generator.bit_generator.ctypes
            self.function_address = ctypes.cast(interface.next_double, ctypes.c_void_p).value or 0
            self.state_address = interface.state_address

    def random(self) -> float:
        return self.generator.random()

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self.random()
