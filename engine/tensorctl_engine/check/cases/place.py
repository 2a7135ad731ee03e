"""Places are values, and a tensor is on the place that was named."""

from collections.abc import Iterator

from tensorctl_engine.check.case import EQUAL, Case, case_id
from tensorctl_engine.check.framework import Target

# Each is true of two places `a` and `b` that are the same.
SAMENESS = {
    "equal": "a == b",
    "not_unequal": "not (a != b)",
    "hash": "hash(a) == hash(b)",
    "in_list": "a in [b]",
}


def cases(target: Target) -> Iterator[Case]:
    if not target.offers("place_of"):
        return
    for pair, (a, b) in pairs(target).items():
        for name, test in SAMENESS.items():
            steps = [f"a = {a}", f"b = {b}", f"got = {test}", "expected = True"]
            yield Case(case_id("place", name, pair), steps, EQUAL)
    for role, other in target.neighbours().items():
        steps = [f"got = {target.place_code} == {other.place_code}", "expected = False"]
        yield Case(
            case_id("place", "differs", "from", role), steps, EQUAL, cards=target.cards(other)
        )


def pairs(target: Target) -> dict[str, tuple[str, str]]:
    tensor = target.tensor("np.ones((2, 3), 'float32')")
    of_tensor = target.code("place_of", x=tensor)
    found = {
        "two_tensors": (of_tensor, of_tensor),
        "view_and_base": (target.code("place_of", x=f"{tensor}[1:]"), of_tensor),
    }
    if target.offers("reduce:sum"):
        total = target.code("reduce:sum", x=tensor, axis=0, keep="")
        found["result_and_input"] = (target.code("place_of", x=total), of_tensor)
    if target.place_code:  # NumPy has no place objects
        found["constructed"] = (target.place_code, target.place_code)
        found["tensor_and_named"] = (of_tensor, target.place_code)
    return found
