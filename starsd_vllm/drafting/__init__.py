"""The drafter, which proposes tokens by looking up the history's last n-grams in earlier text.

An *index* finds the earlier occurrences of those n-grams, and the *mixer* turns the tokens that
followed them into a draft with confidences. Read `index` and `mixer` first: they define the rule.

The rule is implemented twice, and the two forms must give the same drafts, bit for bit.
`mailbox/self_check.py` compares them at start-up, and so does tests/mailbox/test_kernels.py.

                             on the host       on a GPU
    indexes and drafts       loops (numba)     kernels (Triton)
    memory and slots         host              device
    a client's prediction    prediction        prediction_kernels

`launcher` launches Triton kernels cheaply, and `noise` computes vLLM's sampling noise on the host.
"""
