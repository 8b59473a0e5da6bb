import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from workers.engine.scheduling.tree import PrefixTree

ROOT = ("",)


def take(tree, tokens, root=ROOT):
    """Pin the whole path of `tokens`; return it and how much of it was there already."""
    tokens = np.array(tokens, np.int64)
    found = tree.match(root, tokens)
    tree.pin(np.array(found, np.int64))
    path = found + tree.insert(found[-1] if found else root, tokens[len(found) :])
    return np.array(path, np.int64), len(found)


def test_the_least_recently_used_leaf_goes_first():
    tree = PrefixTree(5)
    for tokens in ([1, 2, 3], [1, 4, 5], [1, 2, 3], [9]):
        tree.release(take(tree, tokens)[0])
    assert len(tree.match(ROOT, np.array([1, 2, 3]))) == 3
    assert len(tree.match(ROOT, np.array([1, 4, 5]))) == 2


def test_salts_share_nothing():
    tree = PrefixTree(8)
    take(tree, [1, 2], ("a",))
    assert take(tree, [1, 2], ("b",))[1] == 0
    assert take(tree, [1, 2], ("a",))[1] == 2


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6) | st.integers(0, 9), max_size=80)
)
def test_slots_are_accounted_for_and_never_stand_for_another_prefix(operations):
    tree, held, meaning = PrefixTree(12), [], {}
    for operation in operations:
        if isinstance(operation, int):
            if held:
                tree.release(held.pop(operation % len(held))[0])
        elif len(operation) <= tree.available:
            path, found = take(tree, operation)
            for depth, slot in enumerate(path.tolist()):
                if depth < found:
                    assert meaning[slot] == operation[: depth + 1]
                meaning[slot] = operation[: depth + 1]
            held.append((path, operation))
        assert tree.free + len(tree) == tree.capacity
        assert tree.pinned == len({slot for path, _ in held for slot in path.tolist()})
        for path, tokens in held:
            assert tree.match(ROOT, np.array(tokens)) == path.tolist()
        # No orphans: every node can be reached from the root.
        assert len(tree) == len(
            {slot for tokens in meaning.values() for slot in tree.match(ROOT, np.array(tokens))}
        )
