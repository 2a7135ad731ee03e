"""Source for the functions by which the scripts of the value families judge a result.

Each returns two texts, which are equal if all is well.
"""

# An error is allowed a share of the result's size. A larger one is judged by how far rounding the
# inputs moves that element, which allows for cancellation, ties and steps.
WORST_MISS = '''\
def worst_miss(found, run, inputs, rtol, eps, floor):
    """The element of `found` that is furthest from `run(*inputs)`, beyond what rounding does."""
    wanted = run(*inputs)
    if [a.shape for a in found] != [a.shape for a in wanted]:
        return [f"shapes {{[list(a.shape) for a in results]}}" for results in (found, wanted)]
    for index, (got, expected) in enumerate(zip(found, wanted)):
        inexact = got.dtype.kind in "fc"
        limits = np.finfo(got.dtype if inexact else float)
        clipped = lambda x: np.clip(x.real.astype(float), limits.min, limits.max) + 1j * x.imag
        a, b = clipped(got), clipped(expected)
        scale = abs(b[(abs(b) < limits.max){unmasked}]).max(initial=max(floor, limits.tiny))
        error = np.where(np.isnan(b), 0, np.nan_to_num(abs(a - b), nan=np.inf))
        allowed = np.nan_to_num(rtol * (abs(b) + scale)) * inexact
        if (error > allowed).any():
            moved = moved_by_rounding(run, inputs, index, expected, eps)
            allowed = allowed + (4 * moved if inexact else np.where(moved > 0, np.inf, 0))
            whole_sum = max(np.linalg.norm(x.astype(complex)) for x in inputs)
            if inexact and abs(b).max() <= min(4 * moved.max(), eps * whole_sum):
                allowed = allowed + rtol * whole_sum  # zero in exact arithmetic
        if (error > allowed).any():
            worst = np.unravel_index(np.argmax(np.where(error > allowed, error, 0)), error.shape)
            where = f" at {{list(map(int, worst))}}" + f" of result {{index}}" * (len(found) > 1)
            return f"{{got[worst]!s}}{{where}}", f"{{expected[worst]!s}}{{where}}"
    return "", ""

def moved_by_rounding(run, inputs, index, result, eps):
    moved = np.zeros(result.shape)
    for _ in range(4):
        shares = [eps * rng.uniform(-1, 1, x.shape) for x in inputs]
        for sign in 1, -1:
            nudged = lambda x, share: x * (1 + sign * share) if x.dtype.kind in "fc" else x
            other = run(*map(nudged, inputs, shares))[index]
            if other.shape == result.shape:
                moved = np.fmax(moved, abs(other.astype(complex) - result))
    return moved
'''

# A narrow accumulator spoils most elements. A rounding that tips the other way spoils a few.
TYPICAL_MISS = """\
def typical_miss(found, wanted, rtol, floor):
    for index, (got, expected) in enumerate(zip(found, wanted)):
        error = np.nan_to_num(abs(got + 0j - expected))
        scale = abs(expected[np.isfinite(expected)] + 0j).max(initial=floor)
        if got.dtype.kind in "fc" and got.size and np.median(error) > rtol * scale:
            worst = np.unravel_index(np.argmax(error), error.shape)
            where = f" at {list(map(int, worst))}" + f" of result {index}" * (len(found) > 1)
            return f"{got[worst]!s}{where}", f"{expected[worst]!s}{where}"
    return "", ""
"""

REORDERED = """\
def reordered(arrays, axes, order):
    arrays = list(arrays)
    for index, its_axes in enumerate(axes[: len(arrays)]):
        for axis in its_axes:
            arrays[index] = arrays[index].take(order, axis)
    return arrays
"""

UNSTEADY = "no step gives steady differences"
FLAT = "the result does not change with this input"
# The finest step settles most gradients. A kernel may compute in a narrower dtype than it is given,
# so the coarser ones get a say too. A gradient is wrong only where no step agrees with it, two
# steps agree with each other, and the slopes to the left and the right agree (there is no kink).
WORST_SLOPE = """\
def worst_slope(gradient, run, data, upstream, steps, rtol, eps, floor, count):
    # The element of `gradient` that is furthest from the finite differences of `run(data)`.
    if gradient.shape != data.shape:
        return f"shape {{list(gradient.shape)}}", f"shape {{list(data.shape)}}"
    by_value = np.argsort(data.real, axis=None)[np.linspace(0, data.size - 1, count).astype(int)]
    picks = sorted({{0, data.size - 1, int(np.argmax(abs(gradient))), *by_value}})
    units = [1, 1j] if data.dtype.kind == "c" else [1]
    moves = [(pick, unit) for pick in picks for unit in units]
    result = run(data)
    resolution = eps * np.nan_to_num(abs(upstream * result), posinf=0).max(initial=0)

    def direction(pick, unit):
        change = np.zeros(data.shape, data.dtype)
        change.flat[pick] = unit
        return {direction}

    def slope(pick, unit, step):
        step *= 2 ** np.floor(np.log2(max(1, abs(data.flat[pick]) / steps[-1] / 4)))
        try:
            other = run(data + step * direction(pick, unit))
        except Exception:  # outside its domain
            return np.nan
        change = np.where(other == result, 0, other - result)
        return np.sum({conjugate}(upstream) * change).real / step

    def claim(change):
        return np.sum({conjugate}(gradient)[change != 0] * change[change != 0]).real

    claimed = np.array([claim(direction(*move)) for move in moves])
    agrees, steady, means = np.zeros(len(moves), bool), np.full(len(moves), np.nan), []
    for step in steps:
        left, right = (np.array([slope(*move, h) for move in moves]) for h in (-step, step))
        mean = (left + right) / 2
        allowed = rtol * (abs(mean) + abs(mean[np.isfinite(mean)]).max(initial=floor) / 10)
        agrees |= np.isfinite(mean) & (abs(claimed - mean) <= allowed)
        if agrees.all():
            return "", ""
        if means:
            same, moving = abs(mean - means[-1]) <= allowed / 4, (mean != 0) | (means[-1] != 0)
            if moving.any() and same[moving].mean() >= 0.5:
                steady = np.where(np.isnan(steady) & same & is_telling, means[-1], steady)
        is_telling = (abs(left - right) <= allowed) & ~(abs(claimed - mean) < resolution / step)
        means.append(mean)
    was_absorbed = (steady == 0) & np.any(means, axis=0)
    wrong = ~agrees & np.isfinite(steady) & ~was_absorbed
    if wrong.any() and means[0].any():
        worst = np.argmax(np.where(wrong, np.nan_to_num(abs(claimed - steady), nan=np.inf), -1))
        where = list(map(int, np.unravel_index(moves[worst][0], data.shape)))
        return f"{{claimed[worst]:.6g}} at {{where}}", f"{{steady[worst]:.6g}} at {{where}}"
    if agrees.mean() < 0.5:
        is_flat = not means[0].any() and abs(claimed).max() * steps[0] > resolution
        raise ArithmeticError("{flat}" if is_flat else "{unsteady}")
    return "", ""
"""

# A length that follows the size is 0, and one that never changes stays. Any other may be anything.
IMPLIED_SHAPES = '''\
def implied_shapes(found, larger, sizes):
    """The shapes `found` at size 0, and those that the `larger` ones at these `sizes` imply."""
    def implied(length, lengths):
        if len(set(lengths)) == 1:
            may_count_blocks = lengths[0] == 1 and length == 0 and sizes[-1] < 1000
            return length if may_count_blocks else lengths[0]
        return 0 if len({each / size for each, size in zip(lengths, sizes)}) == 1 else length
    for got, *others in zip(found, *larger):
        if len(set(map(len, others))) == 1:
            lengths = [*got, *["any"] * len(others[0])]
            expected = [implied(*pair) for pair in zip(lengths, zip(*others))]
            if list(got) != expected:
                return f"shape {list(got)}", f"shape {expected}"
    return "", ""
'''
