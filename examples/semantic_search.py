"""Search Python's own reference text by meaning.

pip install sentence-transformers
python examples/semantic_search.py "how do I make sure that cleanup code always runs?"
"""

import sys
from pydoc_data.topics import topics

from sentence_transformers import SentenceTransformer

import ivfkit


def paragraphs() -> dict[str, str]:
    """Distinct paragraphs of prose, under ids such as "try#12"."""
    first_seen: dict[str, str] = {}
    for topic, text in sorted(topics.items()):
        for number, paragraph in enumerate(text.split("\n\n")):
            if len(paragraph.split()) >= 20 and paragraph[0].isalpha():
                first_seen.setdefault(" ".join(paragraph.split()), f"{topic}#{number}")
    return {name: paragraph for paragraph, name in first_seen.items()}


def main(questions: list[str]) -> None:
    model, texts = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"), paragraphs()
    index = ivfkit.build(model.encode(list(texts.values()), convert_to_tensor=True), list(texts), metric="cosine")
    distances, ids = index.search(model.encode(questions), k=3)
    for question, own_distances, own_ids in zip(questions, distances, ids, strict=True):
        print(question)
        for distance, name in zip(own_distances, own_ids, strict=True):
            print(f"  {1 - distance:.2f}  {name}: {texts[name][:160]}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["how do I make sure that cleanup code always runs?", "leaving a loop early"])
