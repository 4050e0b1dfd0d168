"""The adapters that plug us into vLLM. No other package imports vLLM.

vLLM 0.22 to 0.33 build the class in `proposer`. On vLLM 0.34 and later, `plugin` registers our
methods, `speculator_config` configures them, and each worker builds the class in `speculator`.
That class drafts through `steps`, which runs either `mailbox_step` or `blocking_step`.
"""
