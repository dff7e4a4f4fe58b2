"""Growing trees and descending them.

The kernels share one file because numba renews its cache only when a kernel's own file changes.
They allocate nothing and use plain loops, which keeps compilation short.

A node is one integer: from the top, 32 bits for its left child (the right one follows it), 16 for
the feature, 8 for the shift and 8 for the threshold. A row goes right when its bin less the shift,
modulo 256, exceeds the threshold; a shift of 1 thus turns the missing bin from lowest to highest.
A leaf is the complement of its row in the table of leaf means, and so is negative.
"""

import math
from typing import Any, NamedTuple

from numba import boolean, int64, uint64
from numba.extending import intrinsic
from numpy.typing import NDArray

from trialweave_numerics.compilation import kernel

Array = NDArray[Any]

LOW = 0xFFFFFFFF
SMALL_NODE = 256  # up to this size, noting the occupied bins is cheaper than visiting all
SMALLEST_SHARE = 0.05


class Rules(NamedTuple):
    causal: bool  # split on the slope of response on treatment, not on the mean response
    honest: bool
    fraction: float  # of the units, drawn for each pair of trees
    smallest_leaf: int  # growing rows per child; if causal, on each side of the mean treatment
    features_tried: float  # the mean of a Poisson draw
    least_variance: float  # a node whose responses vary no more than this is a leaf


@intrinsic
def _lowest_bit(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(boolean, True))

    return int64(int64), generate


@kernel
def _uniform(key: int, index: int) -> float:
    """SplitMix64's output for a counter. With no state, thread counts cannot change a draw."""
    word = uint64(key) + uint64(index) * uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64(word >> uint64(11)) * 2.0**-53


@kernel
def _label(rows: Array, size: int, data: Array, rules: Rules, labels: Array, tallies: Array) -> int:
    """Give each row its label, which sums to 0 over the node, and its tally; return the total.

    A tally counts the row in its low half and, in its high half, a treatment above the mean.
    """
    mass = response = treatment = product = square = energy = 0.0
    for i in range(size):
        row = rows[i]
        weight, y, w = data[row, 0], data[row, 1], data[row, 2]
        mass += weight
        response += weight * y
        treatment += weight * w
        product += weight * w * y
        square += weight * w * w
        energy += weight * y * y
    if mass <= 0:
        return 0
    response /= mass
    treatment /= mass
    spread = square / mass - treatment * treatment
    if energy / mass - response * response <= rules.least_variance:
        return 0
    if rules.causal and spread < 1e-12:
        return 0
    slope = (product / mass - treatment * response) / spread if rules.causal else 0.0
    total = 0
    for i in range(size):
        row = rows[i]
        weight, y, w = data[row, 0], data[row, 1] - response, data[row, 2] - treatment
        labels[i] = weight * (w * (y - slope * w) if rules.causal else y)
        tallies[i] = 1 + (int64(w > 0) << 32)
        total += tallies[i]
    return total


@kernel
def _best_split(
    codes: Array,
    rows: Array,
    total: int,
    candidates: Array,
    rules: Rules,
    labels: Array,
    tallies: Array,
    sums: Array,
    counts: Array,
    occupied: Array,
    reciprocals: Array,
) -> int:
    """The low half of the node that best separates the labels, or -1 if there is none."""
    size, high = total & LOW, total >> 32
    share = SMALLEST_SHARE * size
    least = max(rules.smallest_leaf, int(share / 2 if rules.causal else share))
    least_high = least if rules.causal else 0
    if high < 2 * least_high or size - high < 2 * least:
        return -1
    # Both halves of a tally are compared at once: a shortfall in either sets its sign bit.
    floor = least + (least_high << 32)
    ceiling = total - high - floor
    signs = -(1 << 63) | (1 << 31)
    best_gain, best = 1e-20, -1
    for feature in candidates:
        bins = codes[feature]
        small = size <= SMALL_NODE
        for word in range(4):
            occupied[word] = 0 if small else -1
        for i in range(size):
            code = bins[rows[i]]
            sums[code] += labels[i]
            counts[code] += tallies[i]
            if small:
                occupied[code >> 6] |= 1 << (code & 63)
        missing_sum, missing = sums[0], counts[0]
        left_sum, left = 0.0, 0
        for word in range(4):
            bits = occupied[word]
            while bits:
                code = uint64(64 * word + _lowest_bit(bits))  # type: ignore[call-arg]
                bits &= bits - 1
                left_sum += sums[code]
                left += counts[code]
                sums[code], counts[code] = 0.0, 0
                by_arm = left - (left >> 32)
                if ((by_arm - floor) | (ceiling - by_arm)) & signs == 0:
                    n = left & LOW
                    gain = left_sum**2 * (reciprocals[uint64(n)] + reciprocals[uint64(size - n)])
                    if gain > best_gain:
                        # With no missing value here, any that comes later joins the larger side.
                        shift = int64(missing == 0 and 2 * n < size)
                        best_gain, best = gain, feature << 16 | shift << 8 | int64(code) - shift
                if missing:
                    known = left - missing
                    by_arm = known - (known >> 32)
                    if ((by_arm - floor) | (ceiling - by_arm)) & signs == 0:
                        n = known & LOW
                        gain = (left_sum - missing_sum) ** 2 * size / (n * (size - n))
                        if gain > best_gain:
                            best_gain, best = gain, feature << 16 | 1 << 8 | int64(code) - 1
    return best


@kernel
def _partition(codes: Array, rows: Array, start: int, end: int, split: int) -> int:
    """Move the rows that go left to the front, without branches; return where the rest begin."""
    bins, shift, threshold = codes[split >> 16], (split >> 8) & 1, split & 255
    middle = start
    for i in range(start, end):
        row = rows[uint64(i)]
        rows[uint64(i)] = rows[uint64(middle)]
        rows[uint64(middle)] = row
        middle += (bins[row] - shift) & 255 <= threshold
    return middle


@kernel
def grow(
    codes: Array,
    data: Array,
    moments: Array,
    units: Array,
    keys: Array,
    rules: Rules,
    work: Any,
    nodes: Array,
    means: Array,
) -> tuple[int, int]:
    """Grow one tree into `nodes` and `means`, and return how much of each it filled.

    `data` is rows × (weight, response, treatment). `keys` seed the pair's draw of units, the
    tree's honest halves and its features. A leaf holds the means of `moments` over its rows.
    """
    growing, estimating, stack, order, labels, tallies, sums, counts, occupied, reciprocals = work
    n_growing = n_estimating = 0
    for row in range(len(units)):
        drawn = _uniform(keys[0], units[row]) < rules.fraction
        grows = _uniform(keys[1], units[row]) < 0.5
        growing[n_growing] = estimating[n_estimating] = row
        n_growing += drawn & (grows | (not rules.honest))
        n_estimating += drawn & ((not grows) | (not rules.honest))
    for feature in range(len(order)):
        order[feature] = feature

    node = start = first = depth = n_leaves = draws = 0
    end, last, n_nodes = n_growing, n_estimating, 1
    while True:
        split, total = -1, 0
        rows = growing[start:end]
        if end - start >= (4 if rules.causal else 2) * rules.smallest_leaf and last - first > 1:
            total = _label(rows, end - start, data, rules, labels, tallies)
        if total:
            # A Poisson count by inversion, then that many features by a partial shuffle.
            draws += len(order) + 1
            chance = math.exp(-rules.features_tried)
            rest = _uniform(keys[2], draws) - chance
            tried = 0
            while tried < len(order) and (rest > 0 or tried == 0):
                other = tried + int(_uniform(keys[2], draws + tried + 1) * (len(order) - tried))
                order[tried], order[other] = order[other], order[tried]
                tried += 1
                chance *= rules.features_tried / tried
                rest -= chance
            split = _best_split(
                codes, rows, total, order[:tried], rules, labels, tallies,
                sums, counts, occupied, reciprocals,
            )  # fmt: skip
        if split >= 0:
            middle = _partition(codes, growing, start, end, split)
            centre = _partition(codes, estimating, first, last, split)
            # A child with no estimating row is pruned on the spot: its sibling takes the node.
            if centre == first:
                start = middle
                continue
            if centre < last:
                nodes[node] = n_nodes << 32 | split
                stack[depth, 0], stack[depth, 1], stack[depth, 2] = n_nodes + 1, end, last
                stack[depth, 3], stack[depth, 4] = middle, centre
                node, n_nodes, depth = n_nodes, n_nodes + 2, depth + 1
            end, last = middle, centre
            continue

        nodes[node] = ~n_leaves
        for column in range(moments.shape[1]):
            moment = 0.0
            for i in range(first, last):
                moment += moments[estimating[uint64(i)], column]
            means[n_leaves, column] = moment / max(last - first, 1)
        n_leaves += 1
        if depth == 0:
            return n_nodes, n_leaves
        depth -= 1
        node, end, last = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        start, first = stack[depth, 3], stack[depth, 4]


@kernel
def descend(
    codes: Array,
    units: Array,
    key: int,
    fraction: float,
    nodes: Array,
    means: Array,
    contrasts: Array,
    active: Array,
    places: Array,
    totals: Array,
) -> None:
    """Add to `totals` the leaf means that rows reach, skipping units in the tree's draw.

    Given `contrasts` (rows × moments), add each row's contrast of the means to the first column.
    Rows descend level by level together, so that no step waits for the one before.
    """
    n_active = 0
    for row in range(len(units)):
        active[n_active] = row
        places[row] = nodes[0]
        n_active += fraction == 0 or _uniform(key, units[row]) >= fraction
    if nodes[0] < 0:
        arrived = n_active
        for i in range(n_active):
            active[len(units) + i] = active[i]
        n_active = 0
    else:
        arrived = 0
    while n_active:
        remaining = 0
        for i in range(n_active):
            row = active[uint64(i)]
            node = places[row]
            code = (codes[uint64((node >> 16) & 0xFFFF), row] - ((node >> 8) & 1)) & 255
            node = nodes[uint64((node >> 32) + (code > (node & 255)))]
            places[row] = node
            active[uint64(remaining)] = active[uint64(len(units) + arrived)] = row
            remaining += node >= 0
            arrived += node < 0
        n_active = remaining
    for i in range(arrived):
        row = active[uint64(len(units) + i)]
        leaf = uint64(~places[row])
        if len(contrasts):
            for column in range(means.shape[1]):
                totals[row, 0] += contrasts[row, column] * means[leaf, column]
        else:
            for column in range(means.shape[1]):
                totals[row, column] += means[leaf, column]
