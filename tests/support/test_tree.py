from concurrent.futures import ThreadPoolExecutor

import optree

from minidl.support import tree


def test_a_dict_keeps_its_order_on_every_thread_and_other_users_of_optree_are_unaffected():
    unsorted = {"b": 1, "a": 2}
    with ThreadPoolExecutor(1) as pool:
        assert tree.leaves_of(unsorted) == pool.submit(tree.leaves_of, unsorted).result() == [1, 2]
    assert optree.tree_leaves(unsorted) == [2, 1]
