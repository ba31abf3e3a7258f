import asyncio

import pytest

from host.frontend.submit_barrier import SubmitBarrier


@pytest.mark.parametrize("turns", range(1, 6))
def test_a_caller_that_polls_can_be_cancelled_at_any_moment(turns):
    async def poll(barrier):
        for _ in range(100):
            await barrier.between_calls()
            await asyncio.sleep(0)

    async def cancel():
        task = asyncio.create_task(poll(SubmitBarrier()))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel())
