"""A builder whose structure and whose numbers have seeds of their own."""

import numpy as np

from benchmarks.random_graphs.builder import Builder
from benchmarks.random_graphs.large import weights


class LargeBuilder(Builder):
    """`pick` and `chance` follow the structure's seed, and `draw` that of the numbers."""

    largest = 200_000

    def __init__(self, structure, seed):
        super().__init__(structure)
        self.numbers, self.opset = np.random.default_rng(seed), 18
        self.kinds = []  # Of the weights.
        self.favoured = []  # The kinds of weights that its motifs are usually found with.
        self.telling = []  # The kinds of input on which this graph is most easily got wrong.
        self.has_baseline = False  # Whether it is made for inputs that lie near `baseline`.
        # What the weights and the inputs agree on, for any number of channels.
        self._exponents, self._odd = self.numbers.uniform(-4, 4, 1024), int(self.numbers.integers(1024))
        self._baseline = np.rint(self.draw(4, 250, 1e3, 1e5, 1e6) * self.numbers.uniform(0.5, 1, 1024))

    def draw(self, *options):
        return options[self.numbers.integers(len(options))]

    def units(self, channels):
        return 10 ** self._exponents[:channels]

    def baseline(self, channels):
        return self._baseline[:channels]

    def odd_channel(self, channels):
        """The one that some weights ignore, and in which some inputs are huge."""
        return self._odd % channels

    def filters(self, *shape):
        w, kind = weights.drawn(self, shape)
        self.kinds.append(kind)
        self.telling += weights.KINDS[kind][2]
        return w
