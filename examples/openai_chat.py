"""Sends a chat request to a vLLM engine that drafts from the service.

Callers need no change, because such an engine has the same OpenAI API as any other. Start an
engine as the README shows, and then run:

    python examples/openai_chat.py [ENGINE_URL]
"""

import sys

from openai import OpenAI


def main(url="http://127.0.0.1:8000"):
    client = OpenAI(base_url=f"{url}/v1", api_key="none")
    reply = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": "Name three rivers in Europe."}],
        max_tokens=32,
    )
    print(reply.choices[0].message.content)
    print(f"({reply.usage.completion_tokens} tokens)")


if __name__ == "__main__":
    main(*sys.argv[1:])
