import pytest
import torch.distributed as dist


@pytest.fixture(autouse=True)
def leave_no_job():
    """Many of these tests save and load in pytest's own process, which makes it a job of one."""
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
