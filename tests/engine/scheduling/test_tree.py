import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from logprobe_workers.engine.scheduling.tree import PrefixTree
from logprobe_workers.messages.namespace import Namespace

BASE = Namespace()


def take(tree, tokens, namespace=BASE):
    """Pin the whole path of `tokens`; return its tip, its slots, and how many were there."""
    tokens = np.array(tokens, np.int64)
    tip, slots = tree.descend(tree.root(namespace), tokens)
    if (found := len(slots)) < len(tokens):
        new = tree.reserve(len(tokens) - found)
        tip, slots = tree.attach(tip, tokens[found:], new), np.concatenate([slots, new])
    return tip, slots.tolist(), found


def contents(tree):
    """Each reachable slot's prefix, read without touching the order of use."""
    prefixes, pending = {}, [(root, []) for root in tree._roots.values()]
    while pending:
        run, prefix = pending.pop()
        for token, slot in zip(np.frombuffer(run.tokens, np.int64), run.slots, strict=True):
            assert slot not in prefixes
            prefixes[slot] = prefix = [*prefix, token]
        assert run.end == len(prefix)
        pending += [(child, prefix) for child in run.children.values()]
    return prefixes


def test_the_least_recently_used_leaf_goes_first():
    tree = PrefixTree(5)
    for tokens in ([1, 2, 3], [1, 4, 5], [1, 2, 3], [9]):
        tree.release(take(tree, tokens)[0])
    assert sorted(contents(tree).values()) == [[1], [1, 2], [1, 2, 3], [1, 4], [9]]


def test_namespaces_share_nothing_and_leave_nothing():
    tree, spaces = (
        PrefixTree(8),
        [BASE, Namespace("new"), Namespace(adapter="a"), Namespace(salt="a")],
    )
    for found in (0, 2):
        for namespace in spaces:
            tip, _, count = take(tree, [1, 2], namespace)
            assert count == found
            tree.release(tip)
    take(tree, range(8), None)
    assert not tree._roots


def test_a_failed_step_takes_only_its_own_slots_along():
    tree = PrefixTree(16)
    tip, *_ = take(tree, [1, 2])
    tree.confirm(0)
    tree.step = 1
    tips = [tree.attach(tip, np.array([3, 4, 5]), tree.reserve(3)), take(tree, [1, 2, 3, 9])[0]]
    for tip in tips:
        tree.release(tip)
    tree.discard(1)
    assert sorted(contents(tree).values()) == [[1], [1, 2]]
    assert (len(tree), tree.pinned) == (2, 0)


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
            before = list(contents(tree).values())
            tip, path, found = take(tree, operation)
            assert found == sum(operation[:end] in before for end in range(1, len(operation) + 1))
            meaning |= {path[depth]: operation[: depth + 1] for depth in range(found, len(path))}
            held.append((tip, path))
        pinned, reachable = {slot for _, path in held for slot in path}, contents(tree)
        assert (tree.pinned, len(tree)) == (len(pinned), len(reachable))
        assert pinned <= reachable.keys()
        assert reachable.items() <= meaning.items()
