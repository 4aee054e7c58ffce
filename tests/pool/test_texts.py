"""How packs of texts wait, join and take turns in a worker."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.models.decoders import write_decoder
from tests.models.folders import write_folder
from tests.pool.faults import tagged, wait_for_jobs
from tests.pool.test_batching import batch_size, until_batched
from tests.pool.test_batching import together as together
from tests.stored.support import delete_all
from tests.support.server import wait_until
from tests.text.support import send, sentences, store_folder, values_of

WORKERS = 1
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _models(_module_pool, tmp_path_factory):
    prompted = {"prompts": {"q": "what is "}, "include_prompt": False}
    store_folder(_module_pool, "e", write_folder(tmp_path_factory.mktemp("e"), **prompted))
    store_folder(_module_pool, "lm", write_decoder(tmp_path_factory.mktemp("lm"), "llama"))
    yield
    delete_all(_module_pool)


def bodies_of(count):
    return [{"inputs": {"text": sentences(1 + n % 3, n, 5)}} for n in range(count)]


@pytest.mark.parametrize("name", ["e", "lm"])
def test_waiting_texts_run_together_with_the_bits_that_they_have_alone(pool, together, name):
    bodies = bodies_of(6)
    if name == "e":
        bodies[1]["prompt_name"] = "q"
        bodies[3]["inputs"]["text_pair"] = ["water"]
    alone = [values_of(pool.http.post(f"/ops/{name}", json=body)) for body in bodies]
    replies = wait_until(lambda: min(map(batch_size, r := together(name, bodies))) == 6 and r)
    for reply, own in zip(replies, alone, strict=True):
        np.testing.assert_array_equal(values_of(reply), own)
    assert pool.http.get(f"/ops/{name}").json()["batch"]


def test_a_model_that_is_stored_with_no_batching_runs_alone(pool, together):
    until_batched(together, "e", bodies_of(3))
    assert pool.http.put("/ops/apart?base=e&batch=false").is_success
    assert set(map(batch_size, together("apart", bodies_of(3)))) == {1}


def test_a_long_request_has_two_packs_out_and_outlives_its_worker(pool, pids, faults, begin):
    texts = sentences(400)
    wanted = values_of(send(pool, "e", texts))
    faults.hold("block", *pids)
    begin(tagged("block"))
    faults.wait_for_start("block")
    with ThreadPoolExecutor(2) as threads:
        bulk = threads.submit(send, pool, "e", texts, timeout=85)
        wait_for_jobs(pool, 1 + 2)  # of its ten packs or so
        query = threads.submit(send, pool, "e", texts[0], timeout=85)
        wait_for_jobs(pool, 1 + 2 + 1)
        psutil.Process(pids[0]).kill()
        faults.release("block")
        np.testing.assert_array_equal(values_of(query.result()), wanted[:1])
        np.testing.assert_array_equal(values_of(bulk.result()), wanted)
