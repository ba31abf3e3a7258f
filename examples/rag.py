"""Answer a question from a few documents, with the `openai` client and two hookhost servers.

host serve sentence-transformers/all-MiniLM-L6-v2 --port 8001 &
host serve &
python examples/rag.py "When does the library open on Saturday?"
"""

import argparse

import numpy as np
from openai import OpenAI

DOCUMENTS = [
    "The library opens at 10 am on Saturdays, and is closed on Sundays.",
    "Members may borrow up to twelve books at a time, for three weeks.",
    "The wifi password for visitors is bluewhale42.",
    "Printing costs 15 cents a page in black and white.",
    "The reading room is on the third floor, next to the map collection.",
    "Bicycles can be parked in the courtyard behind the building.",
]

parser = argparse.ArgumentParser(description="Answer a question from a few documents.")
parser.add_argument("question")
parser.add_argument("--embed-url", default="http://127.0.0.1:8001/v1")
parser.add_argument("--chat-url", default="http://127.0.0.1:8000/v1")
arguments = parser.parse_args()
embedder, chatter = (
    OpenAI(base_url=url, api_key="none") for url in (arguments.embed_url, arguments.chat_url)
)


def served_model(client: OpenAI) -> str:
    return client.models.list().data[0].id


def embed(texts: list[str]) -> np.ndarray:
    reply = embedder.embeddings.create(model=served_model(embedder), input=texts)
    vectors = np.array([one.embedding for one in reply.data])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


similarities = embed(DOCUMENTS) @ embed([arguments.question])[0]
found = [DOCUMENTS[index] for index in np.argsort(-similarities)[:2]]
for document in found:
    print("Source:", document)

prompt = "\n".join([*found, "", f"Answer from the text above. {arguments.question}"])
answer = chatter.chat.completions.create(
    model=served_model(chatter),
    messages=[{"role": "user", "content": prompt}],
    temperature=0,
    max_tokens=48,
)
print("Answer:", answer.choices[0].message.content)
