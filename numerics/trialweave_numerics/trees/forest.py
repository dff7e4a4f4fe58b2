"""A grown forest as plain arrays, and the threads that grow and query it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import numpy as np

from trialweave_numerics.cores import usable_cores
from trialweave_numerics.trees.binning import Bins
from trialweave_numerics.trees.kernels import Array, Rules, descend, grow
from trialweave_protocol.wire import Floats, Integers

Part = TypeVar("Part")

BLOCK = 8192  # rows that descend together: few enough to stay in the processor's cache


class Tree(NamedTuple):
    key: int  # decides which units the tree saw; trees 2i and 2i + 1 share it
    nodes: Array
    means: Array


@dataclass(frozen=True)
class Forest:
    """Trees whose leaves hold the means of any `moments`, so that one forest serves every use."""

    bins: Bins
    trees: Sequence[Tree]
    fraction: float
    n_jobs: int

    @classmethod
    def grown(
        cls,
        features: Floats,
        response: Floats,
        moments: Floats,
        *,
        n_trees: int,
        smallest_leaf: int,
        seed: int | None,
        treatment: Floats | None = None,
        weights: Floats | None = None,
        units: Integers | None = None,
        honest: bool = True,
        fraction: float = 0.5,
        features_tried: int | None = None,
        least_variance: float = 0.0,
        n_jobs: int = 1,
    ) -> Self:
        """Split on the response's mean or, given a treatment, on its slope.

        Rows of one unit are drawn together. Leaves are single precision, so centre the moments.
        """
        n, width = moments.shape
        bins = Bins.of(features)
        codes = bins.codes(features)
        scale = float(response.std()) or 1.0
        data = np.ones((n, 3))
        data[:, 0] = 1 if weights is None else weights
        data[:, 1] = (response - response.mean()) / scale
        data[:, 2] = 0 if treatment is None else treatment
        rules = Rules(
            causal=treatment is not None,
            honest=bool(honest),
            fraction=float(fraction),
            smallest_leaf=int(smallest_leaf),
            features_tried=float(
                min(features_tried or np.ceil(len(codes) ** 0.5 + 20), len(codes))
            ),
            least_variance=float(max(least_variance / scale**2, 1e-12)),
        )
        moments = np.array(moments, dtype=np.float32, order="C")
        drawn = np.array(np.arange(n) if units is None else units, dtype=np.int64)
        keys = np.random.default_rng(seed).integers(2**63, size=(n_trees, 3))
        keys[1::2, 0] = keys[:-1:2, 0]

        def grow_some(part: slice) -> list[Tree]:
            work = _workspace(n, len(codes))
            nodes, means = np.empty(2 * n + 1, np.int64), np.empty((n + 1, width), np.float32)
            trees = []
            for key in keys[part]:
                n_nodes, n_leaves = grow(
                    codes, data, moments, drawn, key, rules, work, nodes, means
                )
                trees.append(Tree(int(key[0]), nodes[:n_nodes].copy(), means[:n_leaves].copy()))
            return trees

        parts = _in_threads(grow_some, n_trees, n_trees, n_jobs)
        return cls(bins, [tree for part in parts for tree in part], rules.fraction, n_jobs)

    def sums(self, features: Floats, units: Integers | None = None) -> Floats:
        """Leaf means summed over trees: rows × moments. Given the rows' units, out of bag."""

        def sum_some(part: slice) -> Floats:
            totals = np.zeros((part.stop - part.start, self.trees[0].means.shape[1]))
            add = self._adder(features, units, part, np.empty((0, 0)))
            for tree in self.trees:
                add(tree, totals)
            return totals

        return np.vstack(_in_threads(sum_some, len(features), BLOCK, self.n_jobs))

    def pair_sums(self, features: Floats, contrasts: Floats, units: Integers | None) -> Floats:
        """For a contrast ψ of each row's leaf means, ψ₁ψ₂ and (ψ₁ + ψ₂)² summed over pairs."""

        def sum_some(part: slice) -> Floats:
            totals = np.zeros((2, part.stop - part.start))
            add = self._adder(features, units, part, np.array(contrasts[part], order="C"))
            for pair in zip(self.trees[::2], self.trees[1::2], strict=False):
                scores = np.zeros((2, totals.shape[1], 1))
                add(pair[0], scores[0])
                add(pair[1], scores[1])
                first, second = scores[:, :, 0]
                totals[0] += first * second
                totals[1] += np.square(first + second)
            return totals

        return np.hstack(_in_threads(sum_some, len(features), BLOCK, self.n_jobs))

    def importance(self, depth: int = 4) -> Floats:
        """Each feature's share of the splits in the top levels, level d weighing 1/d²."""
        counts = np.zeros((depth, len(self.bins.edges)))
        for tree in self.trees:
            for level, feature in _top_splits(tree.nodes, 0, 0, depth):
                counts[level, feature] += 1
        shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
        importance = np.arange(1.0, depth + 1) ** -2 @ shares
        return importance / (importance.sum() or 1.0)

    def _adder(
        self, features: Floats, units: Integers | None, part: slice, contrasts: Floats
    ) -> Callable[[Tree, Floats], None]:
        codes = self.bins.codes(features[part])
        n = codes.shape[1]
        drawn = np.zeros(n, np.int64) if units is None else units[part].astype(np.int64)
        fraction = 0.0 if units is None else self.fraction
        active, places = np.empty(2 * n + 1, np.uint32), np.empty(n, np.int64)
        return lambda tree, totals: descend(
            codes, drawn, tree.key, fraction, tree.nodes, tree.means,
            contrasts, active, places, totals,
        )  # fmt: skip


def _top_splits(nodes: Array, place: int, level: int, depth: int) -> Iterator[tuple[int, int]]:
    node = int(nodes[place])
    if node >= 0 and level < depth:
        yield level, (node >> 16) & 0xFFFF
        for side in (0, 1):
            yield from _top_splits(nodes, (node >> 32) + side, level + 1, depth)


def _workspace(n: int, n_features: int) -> tuple[Array, ...]:
    """Scratch arrays, in the order in which `grow` unpacks them."""
    return (
        np.empty(n + 1, np.uint32),
        np.empty(n + 1, np.uint32),
        np.empty((n + 1, 5), np.int64),
        np.empty(n_features, np.int64),
        np.empty(n),
        np.empty(n, np.int64),
        np.zeros(256),
        np.zeros(256, np.int64),
        np.zeros(4, np.int64),
        1 / np.arange(n + 1).clip(min=1),
    )


def _in_threads(task: Callable[[slice], Part], count: int, most: int, n_jobs: int) -> list[Part]:
    """Run a task over consecutive slices of at most `most` items, and keep their order."""
    threads = n_jobs if n_jobs > 0 else usable_cores()
    size = max(min(most, -(-count // threads)), 1)
    parts = [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]
    if threads == 1:
        return [task(part) for part in parts]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(task, parts))
