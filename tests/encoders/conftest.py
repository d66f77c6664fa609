import pytest
import torch

from taskgraph.encoders.encoder_runner import release_encoders_on_exit


@pytest.fixture(autouse=True, scope="module")
def isolate_cache_and_threads(tmp_path_factory):
    """Loaded encoders are released too, or one left on the simulated device would break the next module."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch, release_encoders_on_exit():
        patch.setenv("TASKGRAPH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
    torch.set_num_threads(thread_count)
