"""The benchmark of images, on a tiny model."""

from loadtest import images
from tests.support.local import local_server
from tests.support.oracle import TOLERANCE
from tests.support.seeing import seeing_folder


def test_both_sides_agree_unless_their_processors_differ(tmp_path):
    folder = images.link_with_longest_edge(seeing_folder("smolvlm"), tmp_path, 16)
    with local_server(folder) as api:

        def measure(peer):
            engine = api.workers.engine
            return images.measure(api.http, peer, [1], 2, lambda: engine.stats.encoded_images)

        same, other = measure(folder), measure(seeing_folder("smolvlm"))
    assert (same["tower_runs"], other["tower_runs"]) == ([2], [0])
    assert same["largest_difference"] < TOLERANCE < 0.01 < other["largest_difference"]
