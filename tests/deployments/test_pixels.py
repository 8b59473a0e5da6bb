"""An engine's replica fetches each image's pixels once, and holds a bounded amount of them."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from logprobe_workers.deployments.pixels import PixelLoader
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.images import Image, PlacedImage
from logprobe_workers.messages.jobs import GenerationJob

SIZE = 100 << 20  # two of them stay while they are idle


class Replica:
    def __init__(self, most_images):
        self.fetched, self.failures = [], 0
        self._loader = PixelLoader(self._fetch, most_images * SIZE)

    async def _fetch(self, image):
        self.fetched.append(image.digest)
        if (failures := self.failures) > 0:
            self.failures = failures - 1
            raise RequestError("lost")
        return replace(image, inputs={"name": image.digest})

    def job(self, names):
        """A job that yields its images' inputs, and runs until it is closed."""

        async def run(job):
            yield "".join(placed.image.inputs["name"] for placed in job.images[0])

        images = tuple(PlacedImage(Image(name, {}, SIZE), np.ones(1, int)) for name in names)
        return self._loader.run(GenerationJob((np.ones(2, int),), (1,), images=(images,)), run)

    async def answer(self, names):
        [inputs] = [batch async for batch in self.job(names)]
        return inputs


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_jobs_share_pixels_and_recent_ones_stay():
    async def main():
        assert await asyncio.gather(*map(replica.answer, ["aba", "b"])) == ["aba", "b"]
        for names in "acab":
            assert await replica.answer(names) == names

    replica = Replica(4)
    asyncio.run(main())
    assert replica.fetched == list("abcb")


def test_a_job_waits_its_turn_for_room_and_one_that_is_too_large_runs_alone():
    async def main():
        await anext(running := replica.job("ab"))
        assert await replica.answer("a") == "a"  # it needs no more room
        gone, large, small = (asyncio.create_task(replica.answer(x)) for x in ("x", "cde", "b"))
        await settle()
        gone.cancel()
        await settle()
        assert (replica.fetched, large.done(), small.done()) == (list("ab"), False, False)
        await running.aclose()
        assert (await large, await small) == ("cde", "b")

    replica = Replica(2)
    asyncio.run(main())
    assert replica.fetched[:5] == list("abcde")


def test_a_failed_fetch_fails_its_job_alone():
    async def main():
        with pytest.raises(RequestError, match="lost"):
            await replica.answer("a")
        assert await replica.answer("ba") == "ba"

    replica = Replica(1)
    replica.failures = 1
    asyncio.run(main())
