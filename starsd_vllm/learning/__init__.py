"""Under `--learn`, small adapters fit a draft model to what each scope's targets say.

An adapter learns from rows that the service has drafted anyway:

1. A pass predicts a token. `bank.adapt` applies each row's adapter, and stores the row's hidden
   state and candidates under a key of its context (`samples.Unconfirmed`).
2. The target commits its token after the same context, and the row becomes a training sample.
3. Between passes, `training.Training` fits the adapter to its samples, a slice at a time.
4. The trained weights become a *candidate*, which is tried on newer samples. It begins to *serve*
   only if it is right more often than the *plain* model, and than the adapter that serves so far.

    interface.py   what the service asks of learning
    adapter.py     an adapter's weights, and how they score tokens
    bank.py        all adapters on the device, and how a pass applies them
    cpu_kernel.py  the same scoring as one compiled loop, for CPUs
    samples.py     rows that wait for their targets' tokens, and each adapter's samples
    trainer.py     the gradient steps, and the device memory that learning takes
    training.py    one adapter's training steps and trials
    files.py       the adapters' files in `--state-dir`

`sources/learner.py` connects sessions and scopes to adapters, and implements the interface.
"""
