import asyncio

from toolcell_runtime.calls.admission import Admission, Ticket
from toolcell_runtime.calls.config import QueueConfig


def test_raising_the_limit_lets_in_as_many_queued_calls_as_now_fit():
    async def scenario():
        admission = Admission(QueueConfig(max_running=1), 0)
        entering = [asyncio.create_task(admission.enter(Ticket("svc", 1))) for _ in range(3)]
        await asyncio.sleep(0)
        assert (admission.running, admission.queued) == (1, 2)
        admission.configure(QueueConfig(max_running=2))
        assert (admission.running, admission.queued) == (2, 1)
        await asyncio.gather(*entering[:2])

    asyncio.run(scenario())
