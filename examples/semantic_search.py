"""A small service that searches documents by meaning, and remembers them across restarts.

    pip install sentence-transformers
    python examples/semantic_search.py FOLDER

It reads one JSON request from each line of standard input, and answers each with a line of JSON:

    {"put": "faq", "tenant": "acme", "text": "Paragraphs, with a blank line between them."}
    {"ask": "how do I get a refund?", "tenant": "acme", "k": 3}
    {"delete": "faq", "tenant": "acme"}

Each tenant sees only its own documents. A change has reached the disk by the time it is answered.
"""

import json
import sys
from collections.abc import Callable

import numpy as np

import ivfkit

Embed = Callable[[list[str]], np.ndarray]  # One row for each text.


def put(index: ivfkit.IVFIndex, embed: Embed, tenant: str, doc: str, text: str) -> dict:
    """Store a row for each paragraph. Those of any earlier version go in the same change."""
    paragraphs = [paragraph.strip() for paragraph in text.split("\n\n") if paragraph.strip()]
    if not paragraphs:
        raise ValueError("the text is empty")
    ids = [json.dumps([tenant, doc, number]) for number in range(len(paragraphs))]
    document = {"tenant": tenant, "doc": doc}
    index.upsert(embed(paragraphs), ids, metadata={**document, "text": paragraphs}, replace=document)
    return {"stored": len(ids)}


def ask(index: ivfkit.IVFIndex, embed: Embed, tenant: str, question: str, k: int) -> dict:
    distances, ids = index.search(embed([question]), k, where={"tenant": tenant})
    about = index.metadata(ids[0])
    hits = [
        {"doc": about["doc"][rank], "text": about["text"][rank], "similarity": round(1 - float(distance), 3)}
        for rank, distance in enumerate(distances[0])
        if np.isfinite(distance)  # The rest is padding, if the tenant has fewer than k paragraphs.
    ]
    return {"hits": hits}


def text_in(request: dict, field: str) -> str:
    """Only text may go into a filter: a dict such as {"$ne": ""} would reach other tenants' rows."""
    if not isinstance(request.get(field), str):
        raise ValueError(f"the request needs text in {field!r}")
    return request[field]


def answer(index: ivfkit.IVFIndex, embed: Embed, request: object) -> dict:
    if not isinstance(request, dict):
        raise ValueError("a request must be a JSON object")
    tenant = text_in(request, "tenant")
    if "put" in request:
        return put(index, embed, tenant, text_in(request, "put"), text_in(request, "text"))
    if "delete" in request:
        return {"removed": index.remove(where={"tenant": tenant, "doc": text_in(request, "delete")})}
    return ask(index, embed, tenant, text_in(request, "ask"), min(request.get("k", 3), 100))


def serve(folder: str, embed: Embed) -> None:
    # The first run makes the folder. Later runs find it as it was left, even if the last one was killed.
    with ivfkit.open(folder, "a", dim=embed(["any text"]).shape[1], metric="cosine", bits=1) as index:
        for line in sys.stdin:
            try:
                reply = answer(index, embed, json.loads(line))
            except (ValueError, TypeError) as error:  # A refused request has changed nothing.
                reply = {"error": str(error)}
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    from sentence_transformers import SentenceTransformer

    serve(sys.argv[1], SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode)
