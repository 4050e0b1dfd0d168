"""Turns logs, as people have them, into conversations in the target's tokens.

`reader.py` has the entry point, `read_logs`. A record passes through the other files in this order:

    records.py    splits files into records
    vllm_log.py   joins the lines of vLLM's own log into requests with their answers
    formats.py    finds the request and the answers in any other record. `messages.py` converts
                  each API's messages and streams for it.
    privacy.py    finds the fields by which the request asked for privacy
    cuts.py       rejects text that a logger has cut
    threads.py    puts the requests in order, and joins them into conversations
    rendering.py  applies the chat template and the tokenizer

`exchange.py` defines the form that all formats are brought to, and the error that skips a record.
"""
