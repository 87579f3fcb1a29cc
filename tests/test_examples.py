"""examples/semantic_search.py, as a process that is killed and started again."""

import contextlib
import json
import subprocess
import sys

import pytest

from tests.reference import ROOT

# In place of a model, a text's vector counts its words.
WITH_COUNTED_WORDS = """
import sys, zlib
import numpy as np
from examples.semantic_search import serve

def embed(texts):
    return np.array([np.bincount([zlib.crc32(word) % 64 for word in t.encode().split()], minlength=64) for t in texts])

serve(sys.argv[1], embed)
"""


@contextlib.contextmanager
def service(*arguments):
    """Gives a function that makes one request. The process is killed at the end, with no chance to close its index."""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as process:

        def request(**fields):
            print(json.dumps(fields), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        try:
            yield request
        finally:
            process.kill()


def texts(reply):
    return [hit["text"] for hit in reply["hits"]]


def test_the_service_survives_a_restart(tmp_path):
    command = ("-c", WITH_COUNTED_WORDS, tmp_path / "index")
    with service(*command) as request:
        assert request(ask="cats", tenant="a") == {"hits": []}
        assert request(put="pets", tenant="a", text="cats purr\n\ndogs bark\n\nfish swim") == {"stored": 3}
        assert request(put="pets", tenant="b", text="cats scratch") == {"stored": 1}
        assert request(put="news", tenant="a", text="stocks fall") == {"stored": 1}
        assert request(put="pets", tenant="a", text="cats nap") == {"stored": 1}

    with service(*command) as request:
        assert request(ask="cats nap", tenant="a", k=1)["hits"] == [
            {"doc": "pets", "text": "cats nap", "similarity": 1}
        ]
        assert texts(request(ask="cats", tenant="a", k=9)) == ["cats nap", "stocks fall"]
        assert "error" in request(delete="pets", tenant={"$ne": ""})
        assert "error" in request(ask="cats", tenant="a", k="many")
        assert request(delete="pets", tenant="a") == {"removed": 1}

    with service(*command) as request:
        assert texts(request(ask="cats", tenant="a")) == ["stocks fall"]
        assert texts(request(ask="cats", tenant="b")) == ["cats scratch"]


@pytest.mark.optin
def test_the_service_with_its_model(tmp_path):
    pytest.importorskip("sentence_transformers")
    with service("examples/semantic_search.py", tmp_path / "index") as request:
        request(put="faq", tenant="a", text="Parcels arrive within a week.\n\nWe return your money within a month.")
        assert "money" in texts(request(ask="how do I get a refund?", tenant="a"))[0]
